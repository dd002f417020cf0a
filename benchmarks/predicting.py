"""`predict` against scikit-learn, and `select` against chance, on labelled embedding files.

Examples are drawn from half of a file's groups, and the other half is scored, over five seeds.

Usage, from the project's root: python -m benchmarks.predicting FILE.npz...
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dinocli.embedding.rows import read_embeddings
from dinocli.heads.classes import fit_classes, select_typical

SEEDS, BINS, BUDGET = 5, 10, 50


def calibration_error(confidences, right):
    bins = np.minimum((confidences * BINS).astype(int), BINS - 1)
    return np.abs(np.bincount(bins, confidences - right)).sum() / len(right)


def ours(vectors, labels, groups, examples, queries):
    known, codes = np.unique(labels[examples], return_inverse=True)
    classifier = fit_classes(
        torch.from_numpy(vectors[examples]), codes, groups[examples], np.arange(len(codes))
    )
    guesses = classifier(torch.from_numpy(vectors[queries]))
    return classifier, guesses, known[guesses.probabilities.argmax(1)] == labels[queries]


def trial(embedded, seed):
    vectors, labels, groups = embedded.vectors, embedded.labels.codes, embedded.groups.codes.astype(np.int64)
    rng = np.random.default_rng(seed)
    units = np.unique(np.where(groups >= 0, groups, -1 - np.arange(len(groups))), return_inverse=True)[1]
    in_pool = (rng.permutation(units.max() + 1) % 2 == 0)[units]
    pool, queries, figures = rng.permutation(np.flatnonzero(in_pool)), np.flatnonzero(~in_pool), {}
    for each in (5, 20):
        examples = np.concatenate([pool[labels[pool] == label][:each] for label in np.unique(labels)])
        classifier, guesses, right = ours(vectors, labels, groups, examples, queries)
        theirs = {
            "k-NN": KNeighborsClassifier(5, weights="distance", metric="cosine"),
            "logistic": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        }
        scores = {
            name: 100 * peer.fit(vectors[examples], labels[examples]).score(vectors[queries], labels[queries])
            for name, peer in theirs.items()
        }
        figures |= {
            f"{each}: {name}": score for name, score in {"predict": 100 * right.mean(), **scores}.items()
        }
    figures["promise off by"] = abs(classifier.expected_accuracy - 100 * right.mean())
    figures["calibration error"] = calibration_error(guesses.probabilities.amax(1).numpy(), right)
    figures["unfamiliar %"] = 100 * guesses.unfamiliar.float().mean().item()
    picked = pool[select_typical(torch.from_numpy(vectors[pool]), BUDGET)]
    for name, examples in (("selected", picked), ("random", pool[:BUDGET])):
        figures[name] = 100 * ours(vectors, labels, groups, examples, queries)[2].mean()
    return figures


def mean_of(rows):
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


def show(name, figures):
    print(f"{name}: " + "; ".join(f"{key} {value:.3g}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    rows = []
    for file in sys.argv[1:]:
        embedded = read_embeddings(Path(file))
        row = mean_of([trial(embedded, seed) for seed in range(SEEDS)])
        rows.append(
            row | {f"{n}: better peer": max(row[f"{n}: k-NN"], row[f"{n}: logistic"]) for n in (5, 20)}
        )
        show(Path(file).stem, row)
    show("On average", mean_of(rows))
