apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tensorops
  labels:
    app.kubernetes.io/name: tensorops
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorops
