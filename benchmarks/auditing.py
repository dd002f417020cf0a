"""How well `audit` ranks planted copies, strays and wrong labels, beside cleanlab on the same features.

Each SET is a folder with `labelled.csv`. It gets 3% each of copies (smaller, and compressed again), images of
the next SET, wrong labels, and blurred images, and four blank frames. It needs `pip install cleanlab`.

Usage, from the project's root: python -m benchmarks.auditing SET SET... --out FOLDER
"""

import argparse
import csv
import logging
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dinocli
from dinocli.launching import keep_freed_memory

SHARE = 0.03


def listed(folder):
    with open(folder / "labelled.csv", encoding="utf-8") as file:
        return [[str((folder / row["path"]).resolve()), row["label"], ""] for row in csv.DictReader(file)]


def planted(folder, other, out):
    """Rows of a path, a label, and what is wrong."""
    rng, rows = random.Random(0), listed(folder)
    count, classes = round(SHARE * len(rows)), sorted({row[1] for row in rows})
    copied, mislabelled, blurred = np.split(np.array(rng.sample(range(len(rows)), 3 * count)), 3)

    def saved(picture, name):
        if not (path := out / f"{folder.name}-{name}.jpg").exists():
            picture.convert("RGB").save(path, quality=85)
        return str(path)

    for at in copied:
        picture, rows[at][2] = Image.open(rows[at][0]), "copy"
        smaller = picture.resize([round(0.8 * side) for side in picture.size])
        rows.append([saved(smaller, f"copy-{at}"), rows[at][1], "copy"])
    for at in mislabelled:
        rows[at][1:] = rng.choice([name for name in classes if name != rows[at][1]]), "wrong label"
    for at in blurred:
        picture = Image.open(rows[at][0]).convert("RGB")
        soft = picture.filter(ImageFilter.GaussianBlur(max(1.5, min(picture.size) / 50)))
        rows[at][::2] = saved(soft, f"blurred-{at}"), "blurred"
    for grey in (0, 8, 245, 255):
        noisy = np.random.default_rng(grey).normal(grey, 2, (200, 200)).clip(0, 255).astype(np.uint8)
        rows.append([saved(Image.fromarray(noisy), f"blank-{grey}"), classes[0], "blank"])
    return rows + [[path, rng.choice(classes), "off-topic"] for path, *_ in rng.sample(listed(other), count)]


def cleanlabs_ranks(table, labels):
    """As its Datalab ranks them, with held-out probabilities from logistic regression for the labels."""
    from cleanlab.outlier import OutOfDistribution
    from cleanlab.rank import get_label_quality_scores

    vectors = dinocli.embed(table, pool="layers").embeddings
    tokens, codes = vectors[:, : vectors.shape[1] // 12], np.unique(labels, return_inverse=True)[1]
    regression = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=200))
    chances = cross_val_predict(regression, vectors, codes, method="predict_proba")
    return {
        "copy": OutOfDistribution({"k": 1}).fit_score(features=tokens, verbose=False),
        "off-topic": -OutOfDistribution().fit_score(features=tokens, verbose=False),
        "wrong label": -get_label_quality_scores(codes, chances),
    }


def report(folder, other, out, with_peer):
    rows, table = planted(folder, other, out), out / f"{folder.name}.csv"
    with open(table, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *(row[:2] for row in rows)])
    found, truth = dinocli.audit(table)["rows"], np.array([row[2] for row in rows])
    originals = {row["copy_of"] for row in found}
    kinds = [
        (row["findings"] or "").replace("near copy", "copy").split("; ")
        + ["copy"] * (row["path"] in originals)
        for row in found
    ]
    ours = {
        "copy": [row["closeness"] or 0 for row in found],
        "off-topic": [row["off_topic"] for row in found],
        "wrong label": [row["label_doubt"] or 0 for row in found],
        "blurred": [-row["sharpness"] for row in found],
        "blank": [-row["contrast"] for row in found],
    }
    theirs = cleanlabs_ranks(table, [row[1] for row in rows]) if with_peer else {}
    for kind in ours:
        is_planted, flagged = truth == kind, np.array([kind in own for own in kinds])
        scored = is_planted | (truth == "")
        auroc, *peer = (
            f"{roc_auc_score(is_planted[scored], np.array(each[kind])[scored]):.3f}"
            for each in (ours, theirs)
            if kind in each
        )
        print(
            f"{folder.name}, {kind}: AUROC {auroc}{''.join(f', cleanlab {each}' for each in peer)}; named "
            f"{flagged[is_planted].mean():.0%} of the planted, "
            f"and {flagged[truth == ''].mean():.1%} of the rest",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("dinocli").setLevel(logging.ERROR)
    keep_freed_memory()
    for folder, other in zip(arguments.sets, arguments.sets[1:] + arguments.sets[:1], strict=True):
        report(folder, other, arguments.out.resolve(), not arguments.no_peer)


if __name__ == "__main__":
    main()
