description: The demo with DINOv2's own loss, which learns far more slowly.
data:
  train: ../examples/fashion-mnist.zip
  eval: ../examples/fashion-mnist.zip
  mean: [0.286, 0.286, 0.286]
  std: [0.353, 0.353, 0.353]
model: {width: 96, depth: 4, heads: 3, patch_size: 7, layerscale: 1, drop_path: 0}
crops:
  global: {size: 28, scale: [0.6, 1.0], blur: 0, solarize: 0}
  local: {count: 2, size: 14, scale: [0.2, 0.5], blur: 0}
  jitter: {saturation: 0, hue: 0}   # the images are grey
  greyscale: 0
head: {prototypes: 1024, width: 512, bottleneck: 64}
teacher: {temperature: 0.02, momentum: {start: 0.95}, balance: sinkhorn}
optimizer: {lr: 1e-3, weight_decay: 0.04, layer_decay: 1, patch_embed_lr_scale: 1}
train: {steps: 600, batch_size: 64}
