# The environment of every Ray node and of MLflow. Secrets belong in `virtex-credentials`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: virtex
data:
  VIRTEX_STORAGE: s3://bucket/virtex
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin # its password is in the Secret `mlflow-login`
  AWS_DEFAULT_REGION: us-east-1
