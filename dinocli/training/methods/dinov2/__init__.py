"""DINOv2: self-distillation with the DINO, iBOT and KoLeo losses."""
