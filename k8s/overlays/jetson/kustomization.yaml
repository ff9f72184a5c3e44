# For k3s, which finds JetPack's container runtime by itself. No device plugin is needed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: hecopipe, newTag: cpu}
  - {name: hecopipe-node, newName: hecopipe, newTag: jetson}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: node
        namespace: hecopipe
      spec:
        template:
          spec:
            runtimeClassName: nvidia
            securityContext:
              supplementalGroups: [44, 104] # video and render, as `getent group` has them there
            containers:
              - name: node
                env:
                  - {name: HECOPIPE_DEVICE, value: cuda}
