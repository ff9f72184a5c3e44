# The job's folder, and a pod for `kubectl cp`, which needs one that runs.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: work
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: files
spec:
  serviceName: files
  selector:
    matchLabels: {app.kubernetes.io/component: files}
  template:
    metadata:
      labels: {app.kubernetes.io/component: files}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: files
          image: hecopipe
          workingDir: /work
          command: [sleep, infinity]
          env:
            - {name: HECOPIPE_SCHEDULER, value: "scheduler:7470"}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: work}}
