"""DINOv2: the DINO, iBOT and KoLeo losses, against a moving average of the student."""
