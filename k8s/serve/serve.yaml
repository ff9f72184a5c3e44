apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  strategy: {type: Recreate} # a pod that ends unloads the model
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
  template:
    metadata:
      labels: {app.kubernetes.io/component: serve}
    spec:
      affinity:
        podAffinity: # beside the volume
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/component: files}
      containers:
        - name: serve
          image: hecopipe
          args: [serve]
          env:
            - {name: HECOPIPE_SCHEDULER, value: "scheduler:7470"}
            - {name: HECOPIPE_LISTEN, value: "0.0.0.0:7490"}
            - {name: HECOPIPE_MODEL, value: /work/run}
            - name: HECOPIPE_API_KEY
              valueFrom:
                secretKeyRef: {name: hecopipe-api, key: key}
          ports:
            - {name: http, containerPort: 7490}
          readinessProbe: # and no liveness probe, since loading a model may take an hour
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: work, mountPath: /work, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: work}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: serve
spec:
  selector: {app.kubernetes.io/component: serve}
  ports:
    - {name: http, port: 7490, targetPort: http}
---
# Any pod may connect, since each request needs the key.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: serve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: serve}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 7490}
