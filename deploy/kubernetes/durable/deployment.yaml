apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops
spec:
  replicas: 1
  # The directory takes one server at a time, so the old one stops before the new one starts.
  strategy:
    type: Recreate
  progressDeadlineSeconds: 2000
  template:
    spec:
      containers:
        - name: server
          volumeMounts:
            - name: maps
              mountPath: /var/lib/tensorops
      volumes:
        - name: maps
          persistentVolumeClaim:
            claimName: tensorops-maps
