"""Whether masks and anomalies are as good after `refine` on a set's own images as before.

A SET has train/ and test/ with masks, or good/ beside test/good/ and test/faulty/, or is laid out as for
`benchmarks.defects`. Anomalies get 16 normal images.

Usage, from the project's root: python -m benchmarks.kept_patches SET... --out FOLDER [--minutes 10]
"""

import json
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import dinocli
from benchmarks.refining import parser_for_sets, train
from dinocli.data.finding import find_images
from dinocli.launching import keep_freed_memory


def auroc(folder, model, work):
    normal = list(find_images([str(folder / "good")]).paths())
    listed = work / f"{folder.name}-normal.txt"
    listed.write_text("\n".join(normal[at] for at in np.linspace(0, len(normal) - 1, 16).astype(int)))
    parts = ("good-test", "test/images") if (folder / "good-test").exists() else ("test/good", "test/faulty")
    sound, faulty = (
        [row["score"] for row in dinocli.anomalies(folder / part, listed, model)["scores"]] for part in parts
    )
    return 100 * roc_auc_score([0] * len(sound) + [1] * len(faulty), sound + faulty)


def score(name, folder, arguments):
    work = arguments.out
    kept, has_normal = work / f"{folder.name}-{name}.json", (folder / "good").exists()
    if not kept.exists():
        model = dinocli.DEFAULT_MODEL
        if name == "refine":
            model, images = kept.with_suffix(""), folder / ("good" if has_normal else "train/images")
            train(name, images, model, arguments)
        if has_normal:
            found = "AUROC", auroc(folder, model, work)
        else:
            found = "mIoU", dinocli.knn_eval(folder, models=model)["models"][0]["results"][0]["miou"]
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def main():
    parser = parser_for_sets(__doc__)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    for folder in map(Path.resolve, arguments.sets):
        (kind, before), (_, after) = (score(name, folder, arguments) for name in ("released", "refine"))
        print(f"{folder.name}: {kind} {before:.1f} released, {after:.1f} refined", flush=True)


if __name__ == "__main__":
    main()
