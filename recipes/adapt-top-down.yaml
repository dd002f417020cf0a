description: The same, for images with no "up" whose colours carry meaning (aerial, microscopy).
extends: adapt
crops:
  quarter_turns: true
  jitter: {brightness: 0.1, contrast: 0.1, saturation: 0.05, hue: 0.025}
  greyscale: 0
