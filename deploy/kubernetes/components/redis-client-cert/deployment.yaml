apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops
spec:
  template:
    spec:
      containers:
        - name: server
          env:
            - name: TENSOROPS_REDIS_CLIENT_CERT
              value: /etc/tensorops/redis/tls.crt
            - name: TENSOROPS_REDIS_CLIENT_KEY
              value: /etc/tensorops/redis/tls.key
