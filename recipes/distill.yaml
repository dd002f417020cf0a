description: Teach a smaller, faster model what --teacher sees in your images.
method: distill
model:
  shrink_position_table: true
  frozen_blocks: auto
  drop_path: 0
crops:
  global: {size: auto, scale: [0.4, 1.0], blur: 0, solarize: 0}
  jitter: {brightness: 0.2, contrast: 0.2, saturation: 0.1, hue: 0.05}
  greyscale: 0
  quarter_turns: auto
  rotation: auto
  upright: 0.5
  follow_shape: true
optimizer:
  lr: {peak: auto, rule: distill, warmup: 3%}
  weight_decay: 0.04
  layer_decay: 1
train: {minutes: 10, batch_size: auto}
