apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -study
patches:
  - target: {kind: RayJob}
    patch: |-
      - op: replace
        path: /spec/entrypoint
        value: >-
          python jobs/run.py --recipe paper
          datasets.captions=s3://bucket/coco
          datasets.coco=s3://bucket/coco
          datasets.lvis=s3://bucket/coco
          datasets.voc=s3://bucket/VOCdevkit
          datasets.imagenet=s3://bucket/imagenet
          datasets.inaturalist=s3://bucket/inaturalist
          probe.data=s3://bucket/VOCdevkit
