description: Go on training released DINOv2 on your own images, with its own loss.
model:
  init: facebook/dinov2-small
  shrink_position_table: true
  drop_path: 0
crops:
  global: {size: 224, scale: [0.5, 1.0], blur: 0, solarize: 0}
  local: {count: 2, size: auto, scale: [0.2, 0.5], blur: 0}
head: {prototypes: auto, width: 1024, bottleneck: 128}
teacher: {temperature: 0.04, momentum: auto, balance: sinkhorn}
loss: {ibot: 0}
optimizer:
  head_warmup: auto
  freeze_prototypes: 0
  lr: {peak: auto, rule: adapt}
  weight_decay: 0.04
train: {minutes: 30, batch_size: 32}
