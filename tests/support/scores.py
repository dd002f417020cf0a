"""Embedding files and their scores."""

import numpy as np


def top1(result):
    return result["models"][0]["results"][0]["top1"]


def write_features(name, seed, rows, classes=8, **more):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(rows) % classes)
    vectors = (np.eye(12)[labels] + 0.6 * rng.normal(size=(rows, 12))) * rng.uniform(0.1, 9, (rows, 1))
    np.savez(
        name,
        embeddings=vectors,
        labels=labels.astype(str),
        paths=[f"{name}/{row}" for row in range(rows)],
        **more,
    )
    return vectors, labels
