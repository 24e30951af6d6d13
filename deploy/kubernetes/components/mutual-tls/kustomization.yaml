# Requires TLS, and a client certificate, by the Secret `tensorops-tls`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
