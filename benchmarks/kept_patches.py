"""Whether masks and anomalies are as good after `refine` on a set's own images as before.

A SET has train/ and test/ with masks, or is one of `benchmarks.detecting`. Anomalies get 16 normal images.

Usage, from the project's root: python -m benchmarks.kept_patches SET... --out FOLDER [--minutes 10]
"""

import json
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import dinocli
from benchmarks.detecting import parts_of
from benchmarks.refining import parser_for_sets, train
from dinocli.launching import keep_freed_memory


def auroc(folder, model, work):
    good, sound, faulty = parts_of(folder)
    listed = work / f"{folder.name}-normal.txt"
    listed.write_text("\n".join(good.path(at) for at in np.linspace(0, len(good) - 1, 16).astype(int)))
    rows = dinocli.anomalies([*sound.paths(), *faulty.paths()], listed, model)["scores"]
    return 100 * roc_auc_score(np.arange(len(rows)) >= len(sound), [row["score"] for row in rows])


def score(name, folder, arguments):
    work = arguments.out
    kept, has_normal = work / f"{folder.name}-{name}.json", (folder / "good").exists()
    if not kept.exists():
        model = dinocli.DEFAULT_MODEL
        if name == "refine":
            model, images = kept.with_suffix(""), folder / ("good" if has_normal else "train/images")
            if not (model / "last.safetensors").exists():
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
