# For the redis overlay and a rediss:// address: presents the keys tls.crt and tls.key of the Secret
# tensorops-redis.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
