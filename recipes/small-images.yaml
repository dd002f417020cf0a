description: DINOv2 from scratch for images of 32 to 64 px, ViT-Ti/4.
# For 64 px images: --set crops.global.size=64 --set model.patch_size=8
model: {arch: tiny, patch_size: 4, layerscale: 1, drop_path: 0.1}
crops:
  global: {size: 32, scale: [0.4, 1.0], blur: 0}
  local: {count: 4, size: auto, scale: [0.1, 0.4], blur: 0}
head: {prototypes: auto, width: 1024, bottleneck: 128}
teacher:
  temperature: {start: 0.04, end: 0.07}
  momentum: {start: auto, end: 1.0}
  balance: sinkhorn
optimizer: {lr: 1e-3, layer_decay: 1, patch_embed_lr_scale: 1}
train: {epochs: 100, batch_size: 256}
