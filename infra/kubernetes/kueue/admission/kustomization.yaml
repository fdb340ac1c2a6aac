# Hands a RayJob to Kueue, which admits all its pods at once and so needs their number fixed.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
labels:
  - pairs: {kueue.x-k8s.io/queue-name: virtex}
patches:
  - target: {kind: RayJob}
    patch: |-
      - {op: add, path: /spec/suspend, value: true}
      - {op: replace, path: /spec/rayClusterSpec/enableInTreeAutoscaling, value: false}
      - {op: remove, path: /spec/rayClusterSpec/autoscalerOptions}
      - {op: test, path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0/name, value: VIRTEX_AUTOSCALER_LIMITS}
      - {op: remove, path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: &pods 1}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: *pods}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: *pods}
