description: Learn from scratch in minutes, for images that no released model suits. Sizes follow the run.
method: coding_rate
data: {mean: auto, std: auto}
model: {arch: auto, patch_size: auto, stem: 32, attention_init: mimetic, layerscale: null, drop_path: 0}
crops:
  global: {size: auto, scale: [0.3, 1.0], blur: 0, solarize: 0}
optimizer:
  muon: true
  lr: {peak: auto, rule: scratch, warmup: 5%}
  weight_decay: 0.04
  layer_decay: 1
  patch_embed_lr_scale: 1
  betas: [0.9, 0.99]
train: {minutes: 10, batch_size: auto}
