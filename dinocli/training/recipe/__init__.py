"""Recipes: their schema, files, checks and schedules. Nothing here imports torch."""
