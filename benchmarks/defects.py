"""Masks against a plain baseline that keeps every patch, on the same features.

SET has train/ and test/, each with images/ and masks/.

Usage, from the project's root: python -m benchmarks.defects SET [MODEL]...
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix

import dinocli
from dinocli import DEFAULT_MODEL
from dinocli.data.annotations import MaskSet, find_mask_set
from dinocli.embedding.patches import mosaics, patch_embedder, patch_grids
from dinocli.hardware import choose_hardware
from dinocli.heads.masks import fit_masks
from dinocli.launching import keep_freed_memory
from dinocli.options import DecodeOptions

CPU = torch.device("cpu")


def all_patches(images):
    return torch.cat([each.grid.flatten(0, 1) for each in images])


def plain_masks(examples, train, test):
    def shares(image):
        planes = F.one_hot(torch.from_numpy(examples.mask(image.row)).long(), len(examples.classes))
        return F.adaptive_avg_pool2d(planes.permute(2, 0, 1).float(), image.grid.shape[:2]).flatten(1).T

    bank, labels = all_patches(train), torch.cat(list(map(shares, train)))
    for _, pixels, grid, *_ in test:
        cosines, places = (grid.flatten(0, 1) @ bank.T).topk(30)
        votes = (
            ((cosines / 0.02).softmax(1)[..., None] * labels[places]).sum(1).T.view(1, -1, *grid.shape[:2])
        )
        yield F.interpolate(votes, pixels.shape[:2], mode="bilinear")[0].argmax(0).numpy()


def mean_iou(truth, guesses):
    pairs = ((truth.mask(row).ravel(), guess.ravel()) for row, guess in enumerate(guesses))
    table = sum(confusion_matrix(*pair, labels=truth.classes) for pair in pairs)
    return 100 * np.mean(table.diagonal() / (table.sum(0) + table.sum(1) - table.diagonal()))


def report_masks(sets, grids):
    examples, truth = (MaskSet.checked(sets[name], DecodeOptions()) for name in ("train", "test"))
    segmenter = fit_masks(examples, grids["train"], CPU)
    ours = mean_iou(truth, map(segmenter.mask, mosaics(grids["test"], lambda tile: segmenter(tile.grid))))
    theirs = mean_iou(truth, plain_masks(examples, grids["train"], grids["test"]))
    print(f"  mIoU {ours:.1f}, baseline {theirs:.1f}", flush=True)


def sets_in(folder):
    return {name: find_mask_set(f"{folder}/{name}") for name in ("train", "test")}


def grids_of(name, sets):
    embedder = patch_embedder(dinocli.load_model(name), choose_hardware("cpu"), DecodeOptions())
    return {part: list(patch_grids(embedder, images, lambda _: None)) for part, images in sets.items()}


if __name__ == "__main__":
    keep_freed_memory()
    sets = sets_in(sys.argv[1])
    for name in sys.argv[2:] or [DEFAULT_MODEL]:
        print(name, flush=True)
        grids = grids_of(name, sets)
        report_masks(sets, grids)
