apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: hecopipe, newTag: cpu}
  - {name: hecopipe-node, newName: hecopipe, newTag: cpu}
