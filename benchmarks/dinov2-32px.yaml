description: The demo of DINOv2's loss, for colour images of 32 px.
extends: demo-dinov2
data: {mean: auto, std: auto}
model: {patch_size: 8}
crops:
  global: {size: 32}
  local: {size: 16}
  jitter: {saturation: 0.2, hue: 0.1}
  greyscale: 0.2
