apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -sweep
patches:
  - target: {kind: RayJob}
    patch: |-
      - op: replace
        path: /spec/entrypoint
        value: >-
          python jobs/sweep.py width --recipe paper --data coco
          datasets.voc=s3://bucket/VOCdevkit
