# An example job. It trains as /work/train.toml says, once that has been copied there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hecopipe
resources: [job.yaml, files.yaml]
components: [../pods]
images:
  - {name: hecopipe, newTag: cpu}
