"""The vision transformer and its head."""
