# Shows in seconds that data, storage and cluster work. It learns nothing of use.
#
#   virtex pretrain --recipe smoke --data DATASET
extends: paper

model: {backbone: resnet18, width: 64}
data:
  image_size: 64
  generated_scenes: 64
  max_tokens: auto
  keep_text: true
  swap_sides: false
  flip: 0
  jitter: 0
  min_crop_area: 0.6
train: {steps: 10, batch_size: 8, log_every: 1, checkpoint_every: 100, eval_every: 100}
optim: {name: adamw, lr: 0.002, backbone_lr: 0.001, weight_decay: 0.01, lookahead_steps: 0, warmup: 0.1}
probe: {every: 5}
cluster: {stage_workers: 1}
datasets: {generated_scenes: 24}
study: {baselines: [random]}

caption: {beam: 2, max_images: 8, previews: 1}
detection:
  short_sides: [64]
  test_short_side: 64
  max_long_side: 96
  precise_bn_batches: 2
  pictures: 2
  options:
    - MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE=16
    - MODEL.RPN.POST_NMS_TOPK_TRAIN=32
    - MODEL.RPN.POST_NMS_TOPK_TEST=8
    - TEST.DETECTIONS_PER_IMAGE=4

transfer:
  imagenet: &classification
    train: {steps: 10, batch_size: 8}
  inaturalist: *classification
  linear: *classification
  finetune: *classification
  few-shot:
    few_shot: {draws: 3}
  coco: &detection
    train: {steps: 2, batch_size: 2}
  lvis: *detection
  voc-det: *detection
  detect: {<<: *detection, data: {image_size: auto}}
