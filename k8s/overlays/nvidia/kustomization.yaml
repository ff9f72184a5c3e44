# For PCs with NVIDIA's device plugin, which hands out the GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: hecopipe, newTag: cpu}
  - {name: hecopipe-node, newName: hecopipe, newTag: cuda}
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
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: node
                env:
                  - {name: HECOPIPE_DEVICE, value: cuda}
                resources:
                  limits: {nvidia.com/gpu: 1}
