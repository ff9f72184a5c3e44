# What every pod has: no privileges, and the cluster's certificates.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
labels:
  - pairs: {app.kubernetes.io/name: hecopipe}
    includeSelectors: true
patches:
  - target: {kind: StatefulSet|DaemonSet|Deployment|Job}
    patch: |
      - {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
      - {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
      - op: add # or five minutes of radio silence would evict it
        path: /spec/template/spec/tolerations
        value:
          - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
          - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
      - op: add
        path: /spec/template/spec/securityContext
        value:
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
      - op: add
        path: /spec/template/spec/containers/0/securityContext
        value:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: HECOPIPE_CERTS, value: /certs}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: certs, mountPath: /certs, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: certs, secret: {secretName: hecopipe-certs, defaultMode: 0440}}
