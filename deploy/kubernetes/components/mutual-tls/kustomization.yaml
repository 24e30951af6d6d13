# Requires of each client a certificate from the authority ca.crt of the Secret `tensorops-tls`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
