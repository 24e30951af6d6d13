# One server, with its maps on a persistent volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - volume.yaml
patches:
  - path: deployment.yaml
