apiVersion: v1
kind: Namespace
metadata:
  name: virtex
---
# Ray's pods and MLflow run as this account. ../workload-identity gives it the bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: virtex
