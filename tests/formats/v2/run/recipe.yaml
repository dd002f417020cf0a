description: ''
data:
  train: [/DATA/images]
  eval: /DATA/images
  channels: 3
  bands: null
  rgb_bands: null
  range: null
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  full_decode: false
model:
  init: null
  shrink_position_table: false
  frozen_blocks: 0
  arch: small
  width: 8
  depth: 2
  heads: 2
  patch_size: 4
  registers: 1
  ffn: mlp
  layerscale: 1.0
  norm_eps: 1.0e-06
  drop_path: 0.25
  drop_path_shape: uniform
crops:
  global:
    size: 16
    scale: [0.32, 1.0]
    blur: [1.0, 0.1]
    solarize: [0.0, 0.2]
  local:
    count: 3
    size: 8
    scale: [0.05, 0.32]
    blur: 0.5
  aspect: [0.75, 1.3333333333333333]
  horizontal_flip: 0.5
  vertical_flip: 0.0
  quarter_turns: false
  jitter:
    probability: 0.8
    brightness: 0.4
    contrast: 0.4
    saturation: 0.2
    hue: 0.1
  greyscale: 0.2
  blur_sigma: [0.1, 1.0]
masks:
  probability: 0.5
  ratio: [0.1, 0.5]
head:
  prototypes: 8
  width: 8
  bottleneck: 4
  gain: scalar
  patch_prototypes: null
  reuse: false
student:
  temperature: 0.1
teacher:
  temperature:
    start: 0.04
    end: 0.07
    over: 30%
    shape: linear
  momentum:
    start: 0.992
    end: 1.0
    over: 100%
    shape: cosine
  balance: centering
  center_momentum: 0.9
loss:
  dino: 1.0
  ibot: 1.0
  koleo: 0.1
  koleo_group: 8
optimizer:
  lr:
    peak: 0.001
    rule: dinov2
    start: 0.0
    end: 1.0e-06
    warmup: 0
    shape: cosine
  weight_decay:
    start: 0.04
    end: 0.4
    over: 100%
    shape: cosine
  layer_decay: 0.9
  patch_embed_lr_scale: 0.2
  head_warmup: 0
  head_lr: 0.001
  freeze_prototypes: 1%
  betas: [0.9, 0.999]
  clip: 3.0
  clip_by: part
train:
  steps: 4
  batch_size: 4
  micro_batch_size: 4
  seed: 0
  precision: fp32
  threads: 1
  compile: false
  parallel: ddp
  activation_checkpointing: false
  log_every: 1
  eval_every: 2
  checkpoint_every: 2
eval:
  k: 1
  max_images: null
