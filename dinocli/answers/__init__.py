"""Answers from a few examples, with no training of the backbone: classes, masks, anomalies, what to label."""
