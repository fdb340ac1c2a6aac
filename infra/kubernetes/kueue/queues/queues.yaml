apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: virtex
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: virtex
spec:
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: virtex}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu, cpu, memory, ephemeral-storage]
      flavors:
        - name: virtex
          resources: # four jobs of one worker pod each
            - {name: nvidia.com/gpu, nominalQuota: 32}
            - {name: cpu, nominalQuota: 340}
            - {name: memory, nominalQuota: 1160Gi}
            - {name: ephemeral-storage, nominalQuota: 640Gi}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: virtex
  namespace: virtex
spec:
  clusterQueue: virtex
