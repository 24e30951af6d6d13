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
            - name: TENSOROPS_PIPELINES
              value: /etc/tensorops/pipelines
          volumeMounts:
            - name: pipelines
              mountPath: /etc/tensorops/pipelines
              readOnly: true
      volumes:
        - name: pipelines
          configMap:
            name: tensorops-pipelines
