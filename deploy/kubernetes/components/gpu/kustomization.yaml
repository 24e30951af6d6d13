# Gives each server a GPU. It needs the CUDA variant of the image, and NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
