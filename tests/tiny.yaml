model: {width: 32, depth: 3, heads: 2, patch_size: 4, layerscale: 1, drop_path: 0.25}
crops:
  global: {size: 16}
  local: {count: 3, size: 8}
  blur_sigma: [0.1, 1]
head: {prototypes: 64, width: 256, bottleneck: 32}
loss: {koleo_group: 8}
optimizer: {lr: {peak: 1e-3, warmup: 0}}
train: {steps: 6, batch_size: 16, precision: fp32, threads: 1}
