apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops
spec:
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          env:
            - name: TENSOROPS_DEVICE
              value: auto
          resources:
            limits:
              nvidia.com/gpu: 1
