apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: virtex
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token # KubeRay makes the token, in a Secret with the cluster's name
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600 # so that a node and its cache outlast the gap between two stages

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
      object-store-memory: "2000000000"
    template:
      spec:
        serviceAccountName: virtex
        enableServiceLinks: false
        securityContext: {runAsNonRoot: true, fsGroup: 1000}
        containers:
          - name: ray
            image: virtex
            envFrom:
              - configMapRef: {name: virtex}
              - secretRef: {name: mlflow-login} # only the head connects to MLflow
              - secretRef: {name: virtex-credentials, optional: true}
            env:
              # maxReplicas times a worker pod's. Without it, a job counts only the nodes that are up.
              - {name: VIRTEX_AUTOSCALER_LIMITS, value: "GPU=32,CPU=320"}
            # Every run, trial and stage has its driver here, and each imports torch.
            resources:
              requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 80Gi}
              limits: {memory: 32Gi}
            volumeMounts:
              - {name: shared-memory, mountPath: /dev/shm}
              - {name: cache, mountPath: /cache}
        volumes:
          - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
          - {name: cache, emptyDir: {sizeLimit: 60Gi}}

  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        object-store-memory: "2000000000"
      template:
        spec:
          serviceAccountName: virtex
          automountServiceAccountToken: false # only the head's autoscaler talks to Kubernetes
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, fsGroup: 1000}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: virtex
              envFrom:
                - configMapRef: {name: virtex}
                - secretRef: {name: virtex-credentials, optional: true}
              # One pod takes a whole machine, so that its GPUs reach each other directly.
              resources:
                requests: {nvidia.com/gpu: "8", cpu: "80", memory: 256Gi, ephemeral-storage: 80Gi}
                limits: {nvidia.com/gpu: "8", memory: 256Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
            - {name: cache, emptyDir: {sizeLimit: 60Gi}}
