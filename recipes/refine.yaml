description: Make released DINOv2 better on your own images in minutes. Start here.
method: refine
model:
  init: facebook/dinov2-small
  shrink_position_table: true
  frozen_blocks: auto
  drop_path: 0
crops:
  global: {size: auto, scale: [0.3, 1.0], blur: 0, solarize: 0}
  quarter_turns: auto
  rotation: auto
  upright: 0.5
  follow_shape: true
refine: {small_size: auto, whole_view: true, anchor: 10, anchor_middle: auto, readout: auto, bank_size: 4096}
optimizer:
  muon: auto
  lr: {peak: auto, rule: refine, warmup: 3%}
  weight_decay: 0.04
  layer_decay: 1
train: {minutes: 10, batch_size: auto}
