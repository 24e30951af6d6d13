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
            # Where GKE mounts the driver. The image's own libraries are found without this.
            - name: LD_LIBRARY_PATH
              value: /usr/local/nvidia/lib64
          resources:
            limits:
              nvidia.com/gpu: 1
