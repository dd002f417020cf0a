"""Numbers and tags from 100 examples, against scikit-learn on the CLS token.

NUMBERS is a table of `path` and one number. TAGS has the same paths, and a column of 0 and 1 for each tag.

Usage, from the project's root: python -m benchmarks.quantities NUMBERS.csv TAGS.csv
"""

import csv
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import StandardScaler

import dinocli

EXAMPLES = 100
DRAWS = 5


def read(table):
    with open(table, newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    paths = np.array([str((Path(table).parent / row[0]).resolve()) for row in rows])
    return header, paths, np.array([row[1:] for row in rows], float)


def predicted(header, paths, labels, known, asked, **options):
    with tempfile.TemporaryDirectory() as folder:
        with open(table := Path(folder, "examples.csv"), "w", newline="", encoding="utf-8") as file:
            rows = ([paths[row], *(f"{each:g}" for each in labels[row])] for row in known)
            csv.writer(file).writerows([header, *rows])
        return dinocli.predict(paths[asked].tolist(), table, **options)


def one_draw(seed, numbers, tags, tokens):
    known, asked = np.split(np.random.default_rng(seed).permutation(len(tokens)), [EXAMPLES])
    rows = StandardScaler().fit(tokens[known]).transform(tokens)
    truth = numbers[2][:, 0]
    found = predicted(*numbers, known, asked, task="numbers", label_column=numbers[0][1])
    value, low, high = np.array([[row["value"], row["low"], row["high"]] for row in found["predictions"]]).T
    peer = RidgeCV(np.logspace(-2, 5, 15)).fit(rows[known], truth[known]).predict(rows[asked])
    scores = {
        "mean error": np.abs(value - truth[asked]).mean(),
        "mean error, estimated": found["mae"],
        "mean error, RidgeCV": np.abs(peer - truth[asked]).mean(),
        "coverage": 100 * np.mean((low <= truth[asked]) & (truth[asked] <= high)),
    }
    present = tags[2]
    found = predicted(*tags, known, asked, task="tags")
    ours = [[row[f"p_{name}"] for name in tags[0][1:]] for row in found["predictions"]]
    fits = (LogisticRegression(max_iter=2000).fit(rows[known], each[known]) for each in present.T)
    peer = np.transpose([fit.predict_proba(rows[asked])[:, 1] for fit in fits])
    return scores | {
        "mAP": 100 * average_precision_score(present[asked], ours),
        "mAP, estimated": found["mean_average_precision"],
        "mAP, logistic regression": 100 * average_precision_score(present[asked], peer),
    }


def main():
    logging.getLogger("dinocli").setLevel(logging.WARNING)
    numbers, tags = map(read, sys.argv[1:])
    tokens = dinocli.embed(numbers[1].tolist())[0]
    draws = [one_draw(seed, numbers, tags, tokens) for seed in range(DRAWS)]
    for name in draws[0]:
        print(f"{name}: {np.mean([each[name] for each in draws]):.3f}")


if __name__ == "__main__":
    main()
