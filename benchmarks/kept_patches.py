"""Whether masks and anomalies are as good after `refine` on a set's own images as before.

A SET has train/ and test/ with masks, or is one of `benchmarks.detecting`, whose three draws are used.

Usage, from the project's root: python -m benchmarks.kept_patches SET... --out FOLDER [--minutes 10]
"""

import json
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import dinocli
from benchmarks.detecting import dino, draws_of, parts_of
from benchmarks.refining import parser_for_sets, train
from dinocli.launching import keep_freed_memory


def auroc(folder, model):
    good, sound, faulty = parts_of(folder)
    is_faulty = np.arange(len(sound) + len(faulty)) >= len(sound)
    draws = dino(model, [sound, faulty], draws_of(good))
    return 100 * np.mean([roc_auc_score(is_faulty, scores) for scores, _ in draws])


def score(name, folder, arguments):
    work = arguments.out
    kept, has_normal = work / f"{folder.name}-{name}.json", (folder / "good").exists()
    if not kept.exists():
        model = dinocli.DEFAULT_MODEL
        if name == "refine":
            model, images = kept.with_suffix(""), folder / ("good" if has_normal else "train/images")
            train(name, images, model, arguments)
        if has_normal:
            found = "AUROC", auroc(folder, model)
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
