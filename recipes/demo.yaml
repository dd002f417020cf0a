description: A tiny model on the bundled Fashion-MNIST sample. Shows in under two minutes that training works.
extends: scratch
data:
  train: ../examples/fashion-mnist.zip
  eval: ../examples/fashion-mnist.zip
crops:   # the clothes are centred, fill the picture and face one way, and their brightness says little
  global: {scale: [0.7, 1.0]}
  horizontal_flip: 0
  jitter: {brightness: 0.4, contrast: 0.4, saturation: 0, hue: 0}
  greyscale: 0
coding_rate: {weight: 2}
train: {steps: 500, eval_every: 125}
eval: {pixels: true}
