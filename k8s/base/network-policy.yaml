# Probes come from the pod's own device, which a policy never blocks.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: members-only
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: hecopipe}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: hecopipe}
      ports:  # one by one, since some network plugins ignore endPort
        - {protocol: TCP, port: 7470}
        - {protocol: UDP, port: 7470}
        - {protocol: TCP, port: 7471}
        - {protocol: UDP, port: 7471}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {protocol: TCP, port: 9470}
