"""Recipes: their schema, loading and schedules. Nothing here imports torch."""
