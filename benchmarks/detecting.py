"""The AUROC and the false alarms of `anomalies`, from three draws of 8 normal images and from all of them.

A SET has good/ beside test/good/ and test/faulty/, or beside good-test/ and test/images/. `plain` is the
cosine distance to the nearest normal patch after the last block. `patchcore` needs anomalib.

Usage, from the project's root: python -m benchmarks.detecting SET... [--ways dino plain patchcore] [-m MODEL]
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms import v2

from dinocli import DEFAULT_MODEL, load_model
from dinocli.data.finding import find_images
from dinocli.embedding.embeddings import top_cosines
from dinocli.embedding.patches import patch_embedder, patch_grids
from dinocli.heads.anomalies import FALSE_ALARMS
from dinocli.launching import keep_freed_memory
from dinocli.options import Options
from dinocli.tasks.anomaly_detection import AnomalyDetector, embedder_to_learn_with

FEW, DRAWS, OPTIONS = 8, 3, Options()


def parts_of(folder):
    tests = ("good-test", "test/images") if (folder / "good-test").exists() else ("test/good", "test/faulty")
    return [find_images([str(folder / part)], for_labels=False) for part in ("good", *tests)]


def draws_of(good):
    return [
        good.take(np.sort(np.random.default_rng(seed).permutation(len(good))[:FEW])) for seed in range(DRAWS)
    ]


def grids(embedder, *sets):
    return [each.grid for images in sets for each in patch_grids(embedder, images, lambda _: None)]


def dino(model, queries, normal_sets):
    embedder = embedder_to_learn_with([model], OPTIONS, [])
    asked = grids(embedder, *queries)
    for normal in normal_sets:
        head = AnomalyDetector.fit(normal, embedder, OPTIONS.progress).head
        yield [head.score(head(grid)) for grid in asked], head.threshold_for(FALSE_ALARMS)


def plain(model, queries, normal_sets):
    embedder = patch_embedder(load_model(model), OPTIONS.hardware, OPTIONS.decoding)
    asked = grids(embedder, *queries)
    for normal in normal_sets:
        bank = torch.cat([grid.flatten(0, 1) for grid in grids(embedder, normal)])
        distances = (1 - top_cosines(grid.flatten(0, 1), bank, 1)[0][:, 0] for grid in asked)
        yield [float(each.topk(math.ceil(len(each) / 100)).values.mean()) for each in distances], None


@torch.no_grad()
def patchcore(_, queries, normal_sets):
    """With anomalib's defaults, but on a ResNet-50 in place of its wide one."""
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepared = v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Resize((256, 256)), normalise]
    )

    def pixels(*sets):
        return (prepared(Image.open(path).convert("RGB"))[None] for images in sets for path in images.paths())

    for normal in normal_sets:
        torch.manual_seed(0)
        model = PatchcoreModel(["layer2", "layer3"], "resnet50.a1_in1k").train()
        model.feature_extractor.eval()
        for each in pixels(normal):
            model(each)
        model.subsample_embedding(0.1)
        yield [float(model.eval()(each).pred_score) for each in pixels(*queries)], None


def report(name, figures):
    """`figures` is [runs, 3]: the AUROC, and the real and the stated false alarms."""
    auroc, real, stated = np.mean(figures, 0)
    alarms = "" if np.isnan(stated) else f"; false alarms {real:.1%}, stated as {stated:.1%}"
    print(f"{name}: AUROC {auroc:.1f}{alarms}", flush=True)


def main():
    ways = {way.__name__: way for way in (dino, plain, patchcore)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--ways", nargs="+", default=["dino", "plain"], choices=list(ways))
    parser.add_argument("--model", "-m", default=DEFAULT_MODEL)
    arguments, totals = parser.parse_args(), {}
    keep_freed_memory()
    for folder in arguments.sets:
        good, *queries = parts_of(folder)
        is_faulty = np.arange(sum(map(len, queries))) >= len(queries[0])
        draws = draws_of(good)
        for way in arguments.ways:
            figures = []
            # The others would take hours, or gigabytes, with all the normal images.
            for scores, threshold in ways[way](arguments.model, queries, draws + [good] * (way == "dino")):
                alarms = (np.nan, np.nan)
                if threshold:
                    alarms = (np.array(scores)[~is_faulty] > threshold.score).mean(), threshold.false_alarms
                figures.append((100 * roc_auc_score(is_faulty, scores), *alarms))
            for name, part in {
                f"{way}, {FEW} normal": figures[:DRAWS],
                f"{way}, all": figures[DRAWS:],
            }.items():
                if part:
                    report(f"{folder.name}, {name}", part)
                    totals.setdefault(name, []).extend(part)
    for name, figures in totals.items():
        report(f"On average, {name}", figures)


if __name__ == "__main__":
    main()
