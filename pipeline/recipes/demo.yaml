# Learns to caption generated scenes of coloured shapes, in about three minutes on two cores.
#
#   virtex pretrain
extends: paper

model: {backbone: resnet18, width: 128, dropout: 0}
# Mild crops and no jitter, so that the captions stay true.
data: {image_size: 64, generated_scenes: 3000, min_crop_area: 0.85, jitter: 0}
train: {steps: 280, batch_size: 32, log_every: 10, checkpoint_every: 100, eval_every: 100}
# The paper's SGD, with its head rate of 0.001, learns nothing from the pixels in so few steps.
optim: {name: adamw, lr: 0.003, backbone_lr: 0.001, weight_decay: 0.01, lookahead_steps: 0, warmup: 0.05}
probe: {every: 100}
