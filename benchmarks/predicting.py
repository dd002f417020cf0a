"""What `predict` and `select` get from a few labels, and whether the promise and the counts hold.

Each FILE is from `dino embed labelled.csv --pool layers`. A draw takes four fifths of it as the folder,
labels a few of those, and scores the rest. The peer is scikit-learn's logistic regression on the CLS token.

Usage, from the project's root: python -m benchmarks.predicting FILE.npz... [--draws 5]
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dinocli

PICKS, ROUNDS, UNEVEN = 30, 3, 10


class Folder:
    """Some rows of a file, whose labels only the benchmark knows."""

    def __init__(self, whole, rows, work):
        self.whole, self.rows, self.work = whole, rows, work
        self.labels, self.paths = whole["labels"][rows], whole["paths"][rows].tolist()
        self.file = self.write("folder.npz", slice(None))

    def write(self, name, places):
        rows = self.rows[places]
        arrays = {key: each[rows] if each.ndim else each for key, each in self.whole.items()}
        np.savez(self.work / name, **arrays)
        return self.work / name

    def picked(self, examples, count):
        known = self.write("examples.npz", examples) if examples else None
        return examples + list(map(self.paths.index, dinocli.select(self.file, count, examples=known)))

    def each_class(self, count):
        own = (np.flatnonzero(self.labels == label) for label in np.unique(self.labels))
        return np.concatenate([rows[: min(count, (len(rows) + 1) // 2)] for rows in own]).tolist()

    def scores(self, examples):
        summary = dinocli.predict(self.file, self.write("examples.npz", examples))
        rest = np.delete(np.arange(len(self.rows)), examples)
        accuracy = 100 * np.mean([summary["predictions"][at]["label"] == self.labels[at] for at in rest])
        tokens = self.whole["embeddings"][self.rows, : self.whole["embeddings"].shape[1] // 12]
        peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        low, high = summary["accuracy_interval"]
        counts = [(own, np.sum(self.labels == name)) for name, own in summary["counts"].items()]
        return {
            "accuracy": accuracy,
            "peer": 100
            * peer.fit(tokens[examples], self.labels[examples]).score(tokens[rest], self.labels[rest]),
            "promise off by": abs(summary["expected_accuracy"] - accuracy),
            "too high by": summary["expected_accuracy"] - accuracy,
            "promise covers": 100 * (low <= accuracy <= high),
            "unfamiliar": 100 * summary["unfamiliar"] / len(rest),
            "suspect": 100 * len(summary["suspect_examples"]) / len(examples),
            "counts cover": 100 * np.mean([own["low"] <= true <= own["high"] for own, true in counts]),
        }


def thinned(labels, rows, rng):
    """The classes fall in size, from the largest to a tenth of it."""
    own = sorted(
        (rows[labels[rows] == label] for label in rng.permutation(np.unique(labels))), key=len, reverse=True
    )
    sizes = len(own[0]) * np.geomspace(1, 1 / UNEVEN, len(own))
    return rng.permutation(
        np.concatenate([each[: round(size)] for each, size in zip(own, sizes, strict=True)])
    )


def draw(whole, seed, work):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(whole["labels"]))
    folder, found, examples = Folder(whole, rows[: len(rows) * 4 // 5], work), {}, []
    for count in (5, 20):
        found[f"{count} a class"] = folder.scores(folder.each_class(count))
    for number in range(1, ROUNDS + 1):
        found[f"round {number}"] = folder.scores(examples := folder.picked(examples, PICKS))
    found["as many at once"] = folder.scores(folder.picked([], ROUNDS * PICKS))
    found["as many at random"] = folder.scores(list(range(ROUNDS * PICKS)))
    folder = Folder(whole, thinned(whole["labels"], rows, rng), work)
    for count in (5, 20):
        found[f"uneven, {count} a class"] = folder.scores(folder.each_class(count))
    return found


def mean_of(tables):
    return {
        way: {key: np.mean([each[way][key] for each in tables]) for key in own}
        for way, own in tables[0].items()
    }


def show(name, table):
    for way, figures in table.items():
        print(
            f"{name}, {way}: " + "; ".join(f"{key} {value:.1f}" for key, value in figures.items()), flush=True
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=5)
    arguments, tables = parser.parse_args(), []
    logging.getLogger("dinocli").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as work:
        for file in arguments.files:
            whole = dict(np.load(file))
            tables.append(mean_of([draw(whole, seed, Path(work)) for seed in range(arguments.draws)]))
            show(file.stem, tables[-1])
    show("On average", mean_of(tables))


if __name__ == "__main__":
    main()
