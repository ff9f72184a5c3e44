# Reached by `kubectl port-forward`; the network policy lets no pod in.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dashboard
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/component: dashboard}
    spec:
      containers:
        - name: dashboard
          image: hecopipe
          args: [dashboard]
          env:
            - {name: HECOPIPE_SCHEDULER, value: "scheduler:7470"}
            - {name: HECOPIPE_LISTEN, value: "0.0.0.0:7480"}
          ports:
            - {name: http, containerPort: 7480}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 20m, memory: 96Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
