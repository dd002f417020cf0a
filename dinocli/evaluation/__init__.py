"""Scoring features: k-NN, the linear probe, IoU and intervals."""
