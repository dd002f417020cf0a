"""Whether patch features still find the same place in a shifted view of a photo.

Each patch that both views show is matched to the other view's most similar patch. A match is right if
that patch holds most of the same pixels. The shifts are not whole patches, so no two patches are equal.

Usage, from the project's root: python -m benchmarks.patch_matching FOLDER_OF_PHOTOS SIZE MODEL...
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

import dinocli
from dinocli.data.finding import find_images


@torch.inference_mode()
def share_matched(model, photo, size, rng):
    patch, grid = model.patch_size, size // model.patch_size
    moves = rng.integers(1, grid // 4 + 1, 2)
    down, right = moves * patch + rng.choice([-1, 1], 2) * (patch // 4)
    side = size + (grid // 4 + 1) * patch
    pixels = torch.from_numpy(np.array(ImageOps.fit(photo, (side, side)))) / 255
    pixels = ((pixels - torch.tensor(model.mean)) / torch.tensor(model.std)).permute(2, 0, 1)
    views = torch.stack([pixels[:, :size, :size], pixels[:, down : down + size, right : right + size]])
    first, second = F.normalize(model(views)[1], dim=-1)
    found = (first @ second.T).argmax(1).view(grid, grid)[moves[0] :, moves[1] :]
    expected = torch.arange(grid**2).view(grid, grid)[: grid - moves[0], : grid - moves[1]]
    return (found == expected).float().mean().item()


def main(folder, size, *names):
    photos = [Image.open(path).convert("RGB") for path in list(find_images([folder]).paths())[:64]]
    baseline = None
    for name in names:
        model, rng = dinocli.load_model(name), np.random.default_rng(0)
        scores = 100 * np.array([share_matched(model, photo, int(size), rng) for photo in photos])
        line = f"{name}: {scores.mean():.1f}% of patches matched"
        if baseline is None:
            baseline = scores
        else:
            change = scores - baseline
            line += f", {change.mean():+.1f} ± {1.96 * change.std(ddof=1) / len(change) ** 0.5:.1f}"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
