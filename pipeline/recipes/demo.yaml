# Learns to caption generated scenes of coloured shapes, in about three minutes on two cores.
#
#   virtex pretrain    # that alone
#   virtex run         # and then all six transfer tasks, their baselines and a report
extends: paper

# With the paper's initialisation and SGD, so few steps learn the colours and not the shapes.
model: {backbone: resnet18, zero_init_residual: false, width: 128, init_std: 0.08, dropout: 0}
optim: &adamw
  name: adamw
  lr: 0.001
  backbone_lr: 0.0005
  weight_decay: 0.01
  clip_norm: 0.5
  lookahead_steps: 0
  warmup: 0.1
data:
  image_size: 64
  generated_scenes: 3000
  max_tokens: auto
  keep_text: true
  swap_sides: false
  # One wording, mild crops, no flip and no jitter: all that is left to predict is in the pixels.
  captions_per_image: 1
  <<: &mild {min_crop_area: 0.85, flip: 0, jitter: 0}
train: {steps: 400, batch_size: 16, log_every: 10, checkpoint_every: 200, eval_every: 200}
probe: {every: 100}

cluster: {stage_workers: 1}
datasets: {generated_scenes: 400}
study: {baselines: [random]}

detection:
  short_sides: [64]
  test_short_side: 64
  max_long_side: 96
  precise_bn_batches: 10
  options:
    - MODEL.ANCHOR_GENERATOR.SIZES=[[30]]
    - MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS=[[1.0]]
    - MODEL.FPN.OUT_CHANNELS=64
    - MODEL.RPN.POST_NMS_TOPK_TRAIN=16
    - MODEL.RPN.POST_NMS_TOPK_TEST=4
    - MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE=8
    - MODEL.ROI_HEADS.POSITIVE_FRACTION=0.5
    - MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION=4
    - MODEL.ROI_BOX_HEAD.FC_DIM=256
    - MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION=7
    - MODEL.ROI_MASK_HEAD.NUM_CONV=1
    - MODEL.ROI_MASK_HEAD.CONV_DIM=32
    - TEST.DETECTIONS_PER_IMAGE=8

transfer:
  voc07:
    data: {eval_crop: 1}
  imagenet: &linear
    data: &whole {<<: *mild, eval_crop: 1}
    train: {steps: 100, batch_size: 16}
    optim: {<<: *adamw, lr: 0.003, reference_batch: 16}
  inaturalist: &fine_tuning
    data: *whole
    train: {steps: 40, batch_size: 16}
    optim: {<<: *adamw, lr: 0.003, backbone_lr: 0.0002, reference_batch: 16, decay: cosine}
  few-shot:
    data: {eval_crop: 1}
  linear: *linear
  finetune: *fine_tuning
  coco: &detection
    train: {steps: 120, batch_size: 4, device_batch_size: 4}
    optim: {<<: *adamw, lr: 0.002, backbone_lr: 0.0002, reference_batch: 4, decay: cosine}
  lvis: *detection
  voc-det: *detection
  detect: {<<: *detection, data: {image_size: auto}}
