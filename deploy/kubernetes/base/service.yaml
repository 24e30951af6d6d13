apiVersion: v1
kind: Service
metadata:
  name: tensorops
  labels:
    app.kubernetes.io/name: tensorops
spec:
  selector:
    app.kubernetes.io/name: tensorops
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
    - name: http
      port: 8000
      targetPort: http
