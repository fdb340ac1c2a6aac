apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: mlflow}
  ports:
    - {name: http, port: 5000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow}
    spec:
      serviceAccountName: virtex
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set MLFLOW_PORT to a URL, which MLflow reads as its port
      securityContext: {runAsNonRoot: true}
      containers:
        - name: mlflow
          image: virtex
          args:
            - mlflow
            - server
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --workers=2
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
            - --artifacts-destination=$(VIRTEX_STORAGE)/mlflow
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
          envFrom:
            - configMapRef: {name: virtex}
            - secretRef: {name: virtex-credentials, optional: true}
          env:
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-database, key: password}
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /app/mlflow-auth.ini}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow-login, key: MLFLOW_TRACKING_PASSWORD}
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: mlflow-server, key: secret-key}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
