# Autoscaled replicas that hold no state, with the maps in a Redis or Valkey of yours.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - autoscaler.yaml
  - disruption-budget.yaml
  - service.yaml
patches:
  - path: deployment.yaml
