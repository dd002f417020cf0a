description: DINOv2 from scratch, ViT-S/14 at 224 px.
model: {arch: small, patch_size: 14, drop_path: 0.1}
crops:
  global: {size: 224, scale: [0.32, 1.0]}
  local: {count: 8, size: auto, scale: [0.05, 0.32]}
head:
  prototypes: auto
teacher:
  temperature: {start: 0.04, end: 0.07, over: 30%}
  momentum: {start: 0.992, end: 1.0}
  balance: centering
loss: {dino: 1.0, ibot: 1.0, koleo: 0.1}
optimizer:
  lr: auto
train: {epochs: 100, batch_size: 256}
