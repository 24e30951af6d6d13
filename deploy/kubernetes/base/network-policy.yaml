# The metrics port has no access control, and shows the names of maps. This takes effect only if the
# cluster's network plugin enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tensorops
  labels:
    app.kubernetes.io/name: tensorops
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: tensorops
  policyTypes: [Ingress]
  ingress:
    # Open to all, since the server asks for a token.
    - ports:
        - port: 50051
        - port: 8000
    # For a Prometheus elsewhere, label its namespace, or add a policy of your own.
    - ports:
        - port: 9464
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
        - namespaceSelector:
            matchLabels:
              tensorops-metrics: allowed
