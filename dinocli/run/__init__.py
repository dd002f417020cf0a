"""A run's life: its loop, folder, checkpoints, health and verdict."""
