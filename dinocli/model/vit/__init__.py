"""DINOv2's vision transformer."""
