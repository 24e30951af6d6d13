apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops
  labels:
    app.kubernetes.io/name: tensorops
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorops
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorops
    spec:
      automountServiceAccountToken: false
      # The variables made for a Service would share the prefix of the server's settings.
      enableServiceLinks: false
      # Longer than --drain-delay and --drain-timeout together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: tensorops
          env:
            - name: TENSOROPS_TOKENS
              value: /etc/tensorops/tokens/tokens
            - name: TENSOROPS_TLS_CERT
              value: /etc/tensorops/tls/tls.crt
            - name: TENSOROPS_TLS_KEY
              value: /etc/tensorops/tls/tls.key
            # These two are for the probes. The certificate must include the DNS name `tensorops`.
            - name: TENSOROPS_CA_CERT
              value: /etc/tensorops/tls/ca.crt
            - name: TENSOROPS_SERVER_NAME
              value: tensorops
            - name: TENSOROPS_LOG_FORMAT
              value: json
            # This also bounds the memory of calls in flight, to well within the limit below.
            - name: TENSOROPS_MAX_MESSAGE_BYTES
              value: 64MiB
            # A CPU limit would throttle calls, and without one the server would count the node's cores.
            - name: TENSOROPS_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          ports:
            - name: grpc
              containerPort: 50051
            - name: http
              containerPort: 8000
            - name: metrics
              containerPort: 9464
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi
          # The kubelet's own gRPC probe cannot use TLS. The command takes that from the environment.
          startupProbe:
            exec:
              command: [tensorops, health, --timeout, 2s]
            periodSeconds: 3
            timeoutSeconds: 3
            # Half an hour to load the maps.
            failureThreshold: 600
          readinessProbe:
            exec:
              command: [tensorops, health, --timeout, 4s]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            exec:
              command: [tensorops, health, --timeout, 9s]
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Whole directories, since the kubelet does not update a file that is mounted by subPath.
          volumeMounts:
            - name: tokens
              mountPath: /etc/tensorops/tokens
              readOnly: true
            - name: tls
              mountPath: /etc/tensorops/tls
              readOnly: true
      volumes:
        - name: tokens
          secret:
            secretName: tensorops-tokens
            defaultMode: 0440
        - name: tls
          secret:
            secretName: tensorops-tls
            defaultMode: 0440
