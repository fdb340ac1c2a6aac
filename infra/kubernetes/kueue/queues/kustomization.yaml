# For a Kueue that has no queues yet. Otherwise, name yours in ../admission.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [queues.yaml]
