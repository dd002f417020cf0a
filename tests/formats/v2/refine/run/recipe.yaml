description: Make released DINOv2 better on your own images in minutes. Start here.
method: refine
data:
  train: [/DATA/images]
  eval: null
  path_column: null
  label_column: null
  split_column: null
  group_column: null
  channels: 3
  bands: null
  rgb_bands: null
  range: null
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  fit: crop
  full_decode: false
  tile: null
  tile_overlap: null
  tile_scale: 1.0
  keep_blank: false
model:
  init: /DATA/start.safetensors
  shrink_position_table: true
  frozen_blocks: 1
  arch: small
  width: 8
  depth: 2
  heads: 2
  patch_size: 4
  stem: 0
  attention_init: random
  positions: table
  registers: 1
  ffn: mlp
  layerscale: 1.0e-05
  norm_eps: 1.0e-06
  drop_path: 0.0
  drop_path_shape: uniform
crops:
  global:
    size: 12
    scale: [0.3, 1.0]
    blur: [0.0, 0.0]
    solarize: [0.0, 0.0]
  aspect: [0.75, 1.3333333333333333]
  horizontal_flip: 0.5
  vertical_flip: 0.0
  quarter_turns: true
  rotation: 45.0
  jitter:
    probability: 0.8
    brightness: 0.4
    contrast: 0.4
    saturation: 0.2
    hue: 0.1
  greyscale: 0.2
  blur_sigma: [0.005357, 0.1071]
refine:
  images: 9
  rounds: 2
  components: 6
  directions: 4
  ridge: 0.3
  keep: 0.0
  temperature: 0.1
  centre_on: 256
  student_scale: [0.4, 1.0]
  student_jitter: 0.5
optimizer:
  muon: false
  lr:
    peak: 0.01
    rule: refine
    start: 0.0
    end: 1.0e-06
    warmup: 3%
    shape: cosine
  weight_decay:
    start: 0.04
    end: 0.04
    over: 100%
    shape: cosine
  layer_decay: 1.0
  patch_embed_lr_scale: 0.2
  head_warmup: 0
  head_lr: 0.001
  betas: [0.9, 0.999]
  clip: 3.0
  clip_by: part
train:
  steps: 6
  batch_size: 4
  micro_batch_size: 4
  seed: 0
  precision: fp32
  threads: 1
  compile: false
  cuda_graphs: false
  parallel: ddp
  activation_checkpointing: false
  log_every: 1
  eval_every: 6
  checkpoint_every: 2
  keep_every: null
eval:
  k: 20
  max_images: null
  pixels: false
