# Two replicas of the image in Dockerfile, for Kubernetes 1.30 or later. kubernetes-validate checks this file against
# the schemas, but it has NOT been run on a cluster.
#
#   kubectl create secret generic fanin --from-literal=token=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fanin
spec:
  replicas: 2
  minReadySeconds: 5
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: fanin }
  template:
    metadata:
      labels: { app: fanin }
    spec:
      # The pause before SIGTERM, the drain, and some to spare.
      terminationGracePeriodSeconds: 40
      containers:
        - name: fanin
          image: fanin:0.2.0
          args: ["hf:sentence-transformers/all-MiniLM-L6-v2", "--drain-timeout=25s"]
          env:
            - name: FANIN_TOKEN
              valueFrom:
                secretKeyRef: { name: fanin, key: token }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          # fanin takes its threads and its memory budget from these.
          resources:
            limits: { cpu: "2", memory: 2Gi }
          # The server answers only once its models are downloaded and loaded.
          startupProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            grpc: { port: 8001 }
            periodSeconds: 2
            timeoutSeconds: 5
          # Requests keep coming for a moment after a pod starts to stop, and a server that drains would refuse them.
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
          securityContext:
            allowPrivilegeEscalation: false
            runAsNonRoot: true
---
apiVersion: v1
kind: Service
metadata:
  name: fanin
spec:
  selector: { app: fanin }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
