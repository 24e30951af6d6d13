apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tensorops-maps
  labels:
    app.kubernetes.io/name: tensorops
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 16Gi
