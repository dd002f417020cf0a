description: The scratch recipe, with the loss and the local crops of demo-dinov2.
extends: scratch
method: dinov2
crops:
  local: {count: 2, size: 16, scale: [0.2, 0.5], blur: 0}
head: {prototypes: 1024, width: 512, bottleneck: 64}
teacher: {temperature: 0.02, momentum: {start: 0.95}, balance: sinkhorn}
