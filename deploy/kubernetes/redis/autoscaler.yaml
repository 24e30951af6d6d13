apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tensorops
  labels:
    app.kubernetes.io/name: tensorops
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: tensorops
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 60
  behavior:
    scaleUp:
      # New replicas take load only as clients reconnect, so let that happen before adding more.
      policies:
        - type: Percent
          value: 100
          periodSeconds: 90
