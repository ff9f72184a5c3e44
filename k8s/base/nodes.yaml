# One on each device that has the label hecopipe/node=true. They reach each other by pod address.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/component: node}
    spec:
      nodeSelector: {hecopipe/node: "true"}
      terminationGracePeriodSeconds: 120 # for the last checkpoint
      containers:
        - name: node
          image: hecopipe-node
          args: [node]
          env:
            - name: HECOPIPE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: HECOPIPE_SCHEDULER, value: "scheduler:7470"}
            - {name: HECOPIPE_LISTEN, value: "0.0.0.0:7471"}
            - {name: HECOPIPE_HEALTH_LISTEN, value: "0.0.0.0:7479"}
            - {name: HF_HOME, value: /state/models}
          ports:
            - {name: grpc, containerPort: 7471, protocol: TCP}
            - {name: udp, containerPort: 7471, protocol: UDP}
            - {name: health, containerPort: 7479}
          # Probes speak no TLS, so they have a port that answers health and nothing else.
          startupProbe:
            grpc: {port: 7479, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7479}
            periodSeconds: 5
            timeoutSeconds: 5
          # "liveness" ignores the network, so a radio outage restarts nothing.
          livenessProbe:
            grpc: {port: 7479, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          # No limits: the device is there to train, and the planner keeps to the memory that is free.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, emptyDir: {}} # it outlives the container, though not the pod
        - {name: tmp, emptyDir: {}}
