# Loads the files of the ConfigMap `tensorops-pipelines` as named pipelines.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
