import numpy as np
import torch


def blobs(each, noise, seed, classes=4):
    """Vectors round a centre for each class, and their labels. `each` is one size, or one for each class."""
    centres = np.random.default_rng(0).normal(size=(classes, 16))
    labels = np.repeat(np.arange(classes), each)
    vectors = 3 + centres[labels] + noise * np.random.default_rng(seed).normal(size=(len(labels), 16))
    return torch.tensor(vectors, dtype=torch.float32), labels
