# The built-in sweeps. Under each recipe's name stands what a user's sweep file would hold.

objective:
  paper:
    fixed: {model.width: 2048}
    grid: &objectives
      model.objective: [bicaptioning, forward, masked_lm, token_classification, multilabel]
  demo: {grid: *objectives}
  smoke: {grid: *objectives}

backbone:
  paper: {grid: {model.backbone: [resnet50, wide_resnet50_2, resnet101]}}
  demo: &small_backbones {grid: {model.backbone: [resnet18, resnet34]}}
  smoke: *small_backbones

width:
  paper: {grid: {model.width: [512, 768, 1024, 2048]}}
  demo: {grid: {model.width: [64, 128, 256]}}
  smoke: {grid: {model.width: [64, 128]}}

depth:
  paper: {grid: {model.depth: [1, 2, 3, 4]}}
  demo: {grid: {model.depth: [1, 2, 3]}}
  smoke: {grid: {model.depth: [1, 2]}}

data-efficiency:
  paper:
    grid: {data.fraction: [0.1, 0.2, 0.5, 1.0], data.captions_per_image: [1, 5]}
    supervised: [0.1, 0.2, 0.5, 1.0]
  demo:
    grid: {data.fraction: [0.1, 1.0], data.captions_per_image: [1, 5]}
    supervised: [0.1, 1.0]
  smoke:
    grid: {data.fraction: [0.5, 1.0], data.captions_per_image: [1, 5]}
    supervised: [0.5, 1.0]
