# The OpenAI API for the run that ../train leaves. It needs the secret hecopipe-api.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hecopipe
resources: [serve.yaml]
components: [../pods]
images:
  - {name: hecopipe, newTag: cpu}
