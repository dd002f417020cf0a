"""Embedding images, embedding files, and search."""
