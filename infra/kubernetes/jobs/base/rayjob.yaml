apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: virtex
spec:
  entrypoint: python jobs/pretrain.py
  backoffLimit: 3 # each try has a new cluster, and resumes from the storage
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec: {} # filled in by kustomization.yaml
