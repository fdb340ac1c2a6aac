# A standing cluster for `ray job submit`. The RayJobs copy its spec, image included.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: virtex
resources: [raycluster.yaml]
images:
  - {name: virtex, newName: registry.example.com/virtex, newTag: cuda}
