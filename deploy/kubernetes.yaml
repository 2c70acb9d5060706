# An application whose calls to one API go through ballast. Needs Kubernetes 1.29 or later.
# Replace both images: `ballast` is what deploy/Dockerfile builds.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ballast-policies
data:
  weather-api.toml: |
    preset = "http-api"

    [proxy]
    upstream = "https://api.example.com"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 2
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      # The application's own stop, and then the proxy's --drain of 30 s.
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # As a sidecar it is ready before the application starts, and stops after it.
        - name: ballast
          image: ballast:local
          restartPolicy: Always
          # Only the pod can call through it. The admin port is read-only, and open to probes and Prometheus.
          args: [proxy, /etc/ballast, --listen, "127.0.0.1:8080", --admin, "0.0.0.0:9090", --threads, "2"]
          env:
            # A postgres:// URL, needed only for a policy with [idempotency] or [governance].
            - name: BALLAST_STORE
              valueFrom:
                secretKeyRef: { name: ballast, key: store, optional: true }
          ports:
            - { name: ballast-admin, containerPort: 9090 }
          startupProbe:
            httpGet: { path: /readyz, port: 9090 }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: 9090 }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole folder: a file mounted by subPath never changes, and so is never reloaded.
            - { name: policies, mountPath: /etc/ballast, readOnly: true }
      containers:
        - name: app
          image: your-app:local
          env:
            - { name: WEATHER_API_URL, value: "http://127.0.0.1:8080" }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      volumes:
        - name: policies
          configMap: { name: ballast-policies }
