apiVersion: v1
kind: Service
metadata:
  name: scheduler
spec:
  selector: {app.kubernetes.io/component: scheduler}
  # A pod counts as unready while its device is out of the control plane's reach, and while it
  # saves before it stops. Nodes still need it then.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7470, protocol: TCP}
    - {name: udp, port: 7470, protocol: UDP}
    - {name: metrics, port: 9470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: scheduler
spec:
  serviceName: scheduler
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/component: scheduler}
    spec:
      terminationGracePeriodSeconds: 120 # for the last checkpoint
      containers:
        - name: scheduler
          image: hecopipe
          args: [scheduler]
          env:
            - {name: HECOPIPE_LISTEN, value: "0.0.0.0:7470"}
            - {name: HECOPIPE_HEALTH_LISTEN, value: "0.0.0.0:7479"}
            - {name: HECOPIPE_METRICS_LISTEN, value: "0.0.0.0:9470"}
            - {name: HF_HOME, value: /state/models}
          envFrom:
            - secretRef: {name: hugging-face, optional: true}
          ports:
            - {name: grpc, containerPort: 7470, protocol: TCP}
            - {name: udp, containerPort: 7470, protocol: UDP}
            - {name: health, containerPort: 7479}
            - {name: metrics, containerPort: 9470}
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
          resources:
            requests: {cpu: 250m, memory: 768Mi}
            limits: {memory: 8Gi}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
