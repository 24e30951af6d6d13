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
            - name: TENSOROPS_ALLOW_PLAINTEXT_TOKENS
              value: "true"
            - name: TENSOROPS_TLS_CERT
              $patch: delete
            - name: TENSOROPS_TLS_KEY
              $patch: delete
            - name: TENSOROPS_CA_CERT
              $patch: delete
            - name: TENSOROPS_SERVER_NAME
              $patch: delete
          volumeMounts:
            - mountPath: /etc/tensorops/tls
              $patch: delete
      volumes:
        - name: tls
          $patch: delete
