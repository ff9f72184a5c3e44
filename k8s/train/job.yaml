apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules:
      - action: FailJob # bad input, which another try does not mend
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/component: train}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # for the last checkpoint
      affinity:
        podAffinity: # beside the volume
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/component: files}
      containers:
        - name: train
          image: hecopipe
          workingDir: /work
          command:
            - sh
            - -c
            - |
              trap 'exit 143' TERM
              echo "waiting for /work/train.toml, and for the scheduler"
              until [ -s train.toml ] && hecopipe health "$HECOPIPE_SCHEDULER"; do sleep 2; done
              [ -f run/run.json ] && set -- --resume
              exec hecopipe train --config train.toml --out run "$@"
          env:
            - {name: HECOPIPE_SCHEDULER, value: "scheduler:7470"}
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: work}}
        - {name: tmp, emptyDir: {}}
