# What the overlays share. It names no store, so use ../durable or ../redis.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - network-policy.yaml
  - service.yaml
