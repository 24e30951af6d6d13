# Its name resolves to every ready replica, so a client spreads its calls over them all. Through the
# Service `tensorops`, a connection stays with one.
apiVersion: v1
kind: Service
metadata:
  name: tensorops-replicas
  labels:
    app.kubernetes.io/name: tensorops
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: tensorops
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
    - name: http
      port: 8000
      targetPort: http
