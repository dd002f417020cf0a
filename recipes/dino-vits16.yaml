description: The original DINO method (2021) from scratch, ViT-S/16 at 224 px.
model: {arch: small, patch_size: 16, layerscale: null, drop_path: 0.1, drop_path_shape: rising}
crops:
  global: {size: 224, scale: [0.4, 1.0]}
  local: {count: 8, size: auto, scale: [0.05, 0.4]}
head: {prototypes: auto, gain: fixed}
teacher:
  temperature: 0.04
  momentum: {start: 0.996, end: 1.0}
loss: {ibot: 0, koleo: 0}
optimizer:
  lr: {peak: auto, rule: dino}
  layer_decay: 1
  patch_embed_lr_scale: 1
  clip_by: tensor
train: {epochs: 100, batch_size: 256}
