"""The mIoU of `predict` for masks: from three draws of a few examples, from scribbles, and from all examples.

A SET has train/ and test/, each with images/ and masks/. `vote` is that of `knn-eval`. Scribbles are straight
strokes within each class, on 2% of the pixels. `speed` times learning, and an image against the vote.

Usage, from the project's root: python -m benchmarks.segmenting SET... [--examples 10] [--ways few vote ...]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np
import torch.nn.functional as F
from PIL import Image, ImageDraw
from scipy import ndimage
from sklearn.metrics import confusion_matrix

from benchmarks.tools import alternate
from dinocli.data.annotations.mask_layouts import find_mask_set
from dinocli.data.annotations.mask_set import MaskSet
from dinocli.embedding.patches import patch_embedder, patch_grids
from dinocli.heads.masks import Votes, joined, mask_blocks
from dinocli.heads.patch_vote import fit_vote
from dinocli.launching import keep_freed_memory
from dinocli.options import Options
from dinocli.reports.measurements import Scale, objects_in
from dinocli.reports.overlays import save_mask
from dinocli.tasks.segmentation import Segmenter, embedder_to_learn_with

OPTIONS, DRAWS, SCRIBBLED = Options(), 3, 0.02
WAYS = ["few", "vote", "scribbles", "all", "speed"]


def checked(images, unmarked=None):
    return MaskSet.checked([images], OPTIONS.decoding, unmarked)[0]


def scribbled(examples, folder):
    """Each class gets a stroke, and then the larger ones more. They keep away from its edge."""
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for row, path in enumerate(map(Path, examples.images.paths())):
        mask = examples.mask(row)
        strokes, reach = np.full_like(mask, 255), min(mask.shape) / 8
        inner = [ndimage.binary_erosion(mask == number, iterations=2) for number in examples.classes]
        inner = [each for each in inner if each.any()]
        weights, waiting = np.sqrt([each.sum() for each in inner]), list(inner)
        while np.mean(strokes < 255) < SCRIBBLED:
            area = waiting.pop() if waiting else inner[rng.choice(len(inner), p=weights / weights.sum())]
            centre, angle = rng.choice(np.argwhere(area))[::-1], rng.uniform(0, np.pi)
            along, line = reach * np.array([np.cos(angle), np.sin(angle)]), Image.new("1", mask.shape[::-1])
            ImageDraw.Draw(line).line([*centre - along, *centre + along], 1, 3)
            strokes = np.where(np.asarray(line) & area, mask, strokes)
        shutil.copy(path, folder / "images")
        Image.fromarray(strokes).save(folder / "masks" / f"{path.stem}.png")
    return checked(find_mask_set(str(folder)))


def mean_iou(test, guesses):
    labels, table = range(255), 0
    for row, guess in enumerate(guesses):
        pairs = np.bincount(test.mask(row).ravel().astype(int) * 256 + guess.ravel())
        seen = np.flatnonzero(pairs)
        table += confusion_matrix(*divmod(seen, 256), labels=labels, sample_weight=pairs[seen])
    both, wanted, given = (each[test.classes] for each in (table.diagonal(), table.sum(1), table.sum(0)))
    return 100 * np.mean(both / (wanted + given - both))


def learned(examples, embedder):
    return Segmenter.fit(examples, embedder, OPTIONS.progress)


def voting(examples, embedder):
    plain = patch_embedder(embedder.model, OPTIONS.hardware, OPTIONS.decoding)
    vote = fit_vote(examples, patch_grids(plain, examples.tiles, lambda _: None), OPTIONS.hardware.device)

    def blocks(image):
        last = F.normalize(image.grid[..., -embedder.model.width :], dim=2)
        return mask_blocks(image.file_size, [Votes(image.box, vote(last))], examples.classes)

    return plain, blocks


def scored(way, examples, embedder, test, queries):
    """The real mIoU, and the printed one."""
    if way == "vote":
        _, blocks = voting(examples, embedder)
        return mean_iou(test, (joined(each.file_size, blocks(each)) for each in queries)), np.nan
    with tempfile.TemporaryDirectory() as folder:
        head = learned(scribbled(examples, Path(folder)) if way == "scribbles" else examples, embedder)
    guesses = (joined(each.file_size, head.blocks(each.file_size, [each], Scale())) for each in queries)
    return mean_iou(test, guesses), fmean(each for each in head.facts["iou"].values() if each is not None)


def speed(examples, embedder, images):
    began, head = time.perf_counter(), learned(examples, embedder)
    taken, (plain, blocks) = time.perf_counter() - began, voting(examples, embedder)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "mask.png"

        def ours():
            for each in patch_grids(embedder, images, lambda _: None):
                save_mask(path, each.file_size, head.blocks(each.file_size, [each], Scale()), None)
                list(objects_in(path, head.names, Scale()))

        def votes():
            for each in patch_grids(plain, images, lambda _: None):
                save_mask(path, each.file_size, blocks(each), None)

        times = alternate({"ours": ours, "votes": votes}, 3)
    return f"learning takes {taken:.0f} s, and an image {times['ours'] / times['votes']:.2f} times the vote's"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--examples", type=int, default=10)
    parser.add_argument("--ways", nargs="+", default=WAYS[:2], choices=WAYS)
    arguments = parser.parse_args()
    keep_freed_memory()
    embedder = embedder_to_learn_with([], OPTIONS, [])
    for folder in arguments.sets:
        train, test = (checked(find_mask_set(str(folder / name))) for name in ("train", "test"))
        orders = (np.random.default_rng(seed).permutation(len(train.images)) for seed in range(DRAWS))
        draws, queries = [train.take(np.sort(order[: arguments.examples])) for order in orders], []
        for way in arguments.ways:
            if way == "speed":
                print(
                    f"{folder.name}: {speed(draws[0], embedder, test.images.take(np.arange(10)))}", flush=True
                )
                continue
            queries = queries or list(patch_grids(embedder, test.images, lambda _: None))
            runs = [
                scored(way, each, embedder, test, queries) for each in ([train] if way == "all" else draws)
            ]
            real, printed = np.transpose(runs)
            said = (
                ""
                if way == "vote"
                else f"; printed {printed.mean():.1f}, off by {np.abs(printed - real).mean():.1f}"
            )
            print(f"{folder.name}, {way}: mIoU {real.mean():.1f} {real.round(1)}{said}", flush=True)


if __name__ == "__main__":
    main()
