description: Make released DINOv2 better on your own images.
model: {init: facebook/dinov2-small, drop_path: 0}
crops:
  global: {size: 224, scale: [0.5, 1.0], blur: 0, solarize: 0}
  local: {count: 2, scale: [0.2, 0.5], blur: 0}
head: {prototypes: 1024, width: 1024, bottleneck: 128}
teacher: {temperature: 0.04, momentum: {start: 0.95}, balance: sinkhorn}
loss: {ibot: 0}
optimizer: {lr: 1.5e-4, head_warmup: 15%, freeze_prototypes: 0, weight_decay: 0.04}
train: {minutes: 10, batch_size: 32}
