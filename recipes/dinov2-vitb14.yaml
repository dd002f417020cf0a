description: DINOv2 from scratch, ViT-B/14 at 224 px.
extends: dinov2-vits14
model: {arch: base, drop_path: 0.2}
train: {batch_size: 512}
