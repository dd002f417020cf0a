"""Embeddings, their files and their scores."""
