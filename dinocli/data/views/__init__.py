"""From pixels to batches."""
