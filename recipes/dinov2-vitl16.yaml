description: The DINOv2 paper's short ImageNet run, ViT-L/16. It needs weeks of one GPU.
extends: dinov2-vits14
model: {arch: large, patch_size: 16, drop_path: 0.3}
head: {prototypes: 65536, gain: per_prototype}
loss: {koleo_group: 64}
train: {steps: 125000, batch_size: 2048}
