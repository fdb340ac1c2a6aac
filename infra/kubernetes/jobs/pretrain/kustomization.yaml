apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -pretrain
patches:
  - target: {kind: RayJob}
    patch: |-
      - op: replace
        path: /spec/entrypoint
        value: >-
          python jobs/pretrain.py --recipe paper --data coco --name base
          cluster.workers=8
