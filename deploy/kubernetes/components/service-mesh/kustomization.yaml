# For pods whose traffic a service mesh encrypts: no TLS of the server's own, and no Secret
# `tensorops-tls`. Clients need allow_plaintext_tokens. It excludes ../mutual-tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: deployment.yaml
