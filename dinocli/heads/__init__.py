"""Heads that are fitted on features: classes, masks and anomalies."""
