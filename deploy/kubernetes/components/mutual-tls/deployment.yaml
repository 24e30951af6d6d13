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
            - name: TENSOROPS_TLS_CERT
              value: /etc/tensorops/tls/tls.crt
            - name: TENSOROPS_TLS_KEY
              value: /etc/tensorops/tls/tls.key
            - name: TENSOROPS_TLS_CLIENT_CA
              value: /etc/tensorops/tls/ca.crt
            # The rest is for the probes, which present the server's own certificate.
            - name: TENSOROPS_CA_CERT
              value: /etc/tensorops/tls/ca.crt
            - name: TENSOROPS_CLIENT_CERT
              value: /etc/tensorops/tls/tls.crt
            - name: TENSOROPS_CLIENT_KEY
              value: /etc/tensorops/tls/tls.key
            - name: TENSOROPS_SERVER_NAME
              value: tensorops
          volumeMounts:
            - name: tls
              mountPath: /etc/tensorops/tls
              readOnly: true
      volumes:
        - name: tls
          secret:
            secretName: tensorops-tls
            defaultMode: 0440
