# A RayJob on a cluster of its own, whose spec is that of ../../cluster. As it is, it runs the demo.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: virtex
resources: [../../cluster, rayjob.yaml]
replacements:
  - source: {kind: RayCluster, fieldPath: spec}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec]
patches:
  - target: {kind: RayCluster}
    patch: |-
      - op: add
        path: /metadata/annotations/config.kubernetes.io~1local-config
        value: "true"
