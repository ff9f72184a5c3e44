apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hecopipe
resources: [namespace.yaml, scheduler.yaml, nodes.yaml, dashboard.yaml, network-policy.yaml]
components: [../pods]
