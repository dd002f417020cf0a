"""Our weights file, and a converter for each foreign format."""

# Here, so that `--help` can name it without importing torch.
DEFAULT_MODEL = "facebook/dinov2-small"
