"""The head for masks: a small network on the patches' features, sharpened by one on the pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.data.annotations.mask_values import UNMARKED, Mask
from dinocli.data.decode.raster import Values
from dinocli.data.image_set import Box
from dinocli.embedding.patches import Stitched
from dinocli.hardware import Hardware
from dinocli.options import Advance

BLOCK = 512
_HIDDEN = 64
_CHANNELS = 16
_DROPPED = 0.2
# A step takes so many crops, of so many patches a side, and some single patches.
_CROPS = 6
_CROP_SIDE = 8
_LOOSE_PATCHES = 128
_RATE = 6e-3
_DECAY = 0.05
_PIXEL_HIDDEN = 32
_PIXEL_STEPS = 300
_PIXELS_OF_A_CLASS = 2**15
_PIXELS_IN_A_STEP = 1024
_PIXEL_SHARE = 0.55  # over half, so that a pixel which is sure of its class overrules its patch
_PATCHES_KEPT = 2048
_EXAMPLES_TRIED = 32
# On four sets, new images were at most 0.06 further than the furthest example, and other sets' at least 0.11.
_MARGIN = 0.1
_USUAL_DISTANCE = 0.3  # stands in where there is one example


def blocks_to_mix(depth: int) -> tuple[tuple[int, ...], ...]:
    """The block at the end of each quarter. Early ones know textures, and late ones things."""
    return tuple((number,) for number in sorted({math.ceil(depth * part / 4) for part in (1, 2, 3, 4)}))


def convolution(inputs: int, outputs: int, dilation: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


class PixelClassifier(nn.Sequential):
    """Logits from each pixel's own values, for what is too small for a patch, and known by its colour."""

    def __init__(self, bands: int, classes: int) -> None:
        super().__init__(
            nn.Linear(bands, _PIXEL_HIDDEN),
            nn.ReLU(),
            nn.Linear(_PIXEL_HIDDEN, _PIXEL_HIDDEN),
            nn.ReLU(),
            nn.Linear(_PIXEL_HIDDEN, classes),
        )


class MaskHead(nn.Module):
    """Coarse logits from each patch, plus a correction from convolutions at half the size."""

    mean: Tensor
    std: Tensor
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, width: int, bands: int, classes: int, patch: int) -> None:
        super().__init__()
        self.classes = classes
        self.by_pixel: PixelClassifier | None = None
        stride = 1 if patch % 2 else 2
        self.mean = nn.Buffer(torch.zeros(width))
        self.std = nn.Buffer(torch.ones(width))
        self.pixel_mean = nn.Buffer(torch.zeros(bands, 1, 1))
        self.pixel_std = nn.Buffer(torch.ones(bands, 1, 1))
        self.on_patches = nn.Sequential(
            nn.Linear(width, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, classes + _CHANNELS)
        )
        self.on_pixels = nn.Sequential(
            nn.PixelUnshuffle(stride),
            convolution(bands * stride**2, _CHANNELS),
            convolution(_CHANNELS, _CHANNELS, 2),
        )
        self.on_both = nn.Sequential(
            convolution(2 * _CHANNELS, 2 * _CHANNELS),
            convolution(2 * _CHANNELS, _CHANNELS, 2),
            nn.Conv2d(_CHANNELS, classes * stride**2, 1),
            nn.PixelShuffle(stride),
        )

    def of_patches(self, features: Tensor) -> Tensor:
        """[images, ..., width] → the logits, and further channels for the pixels' network."""
        features = (features - self.mean) / self.std
        if self.training:  # the same features are dropped all over an image
            shape = len(features), *[1] * (features.ndim - 2), features.shape[-1]
            features = features * ((torch.rand(shape) > _DROPPED) / (1 - _DROPPED)).to(features)
        found: Tensor = self.on_patches(features)
        return found

    def forward(self, pixels: Tensor, grid: Tensor) -> Tensor:
        """Normalised pixels, and their patches as [images, rows, columns, width] → each pixel's logits."""
        planes = self.of_patches(grid).permute(0, 3, 1, 2)
        pixels = ((pixels - self.pixel_mean) / self.pixel_std).contiguous(memory_format=torch.channels_last)
        fine = self.on_pixels(pixels)
        hints = F.interpolate(planes[:, self.classes :], fine.shape[2:], mode="bilinear").to(fine.dtype)
        coarse = F.interpolate(
            planes[:, : self.classes].float().contiguous(), pixels.shape[2:], mode="bilinear"
        )
        logits: Tensor = coarse + self.on_both(torch.cat([fine, hints], 1)).float().contiguous()
        return logits

    def chances(self, pixels: Tensor, grid: Tensor) -> Tensor:
        """[images, classes, height, width]: probabilities."""
        found: Tensor = self(pixels, grid).softmax(1)
        if self.by_pixel is None:
            return found
        values = ((pixels - self.pixel_mean) / self.pixel_std).permute(0, 2, 3, 1)
        own: Tensor = self.by_pixel(values).float().softmax(3).permute(0, 3, 1, 2)
        return (1 - _PIXEL_SHARE) * found + _PIXEL_SHARE * own

    @torch.no_grad()
    def probabilities(self, pixels: Tensor, grid: Tensor, hardware: Hardware) -> Tensor:
        """[classes, height, width] for one image, on the CPU."""
        with autocast(hardware):
            return self.chances(pixels[None].to(self.mean), grid[None].to(self.mean))[0].cpu()


class ExamplePatches(nn.Module):
    """A sample of the examples' last features, which tells how unlike them an image is."""

    patches: Tensor
    unfamiliar_from: Tensor

    def __init__(self, patches: Tensor, unfamiliar_from: Tensor) -> None:
        super().__init__()
        self.patches = nn.Buffer(patches)
        self.unfamiliar_from = nn.Buffer(unfamiliar_from)

    @classmethod
    def of(cls, grids: Sequence[Tensor], width: int) -> "ExamplePatches":
        """An image is unfamiliar if it is clearly further from the examples than any is from the others."""
        rng = np.random.default_rng(0)
        share = max(_PATCHES_KEPT // len(grids), 1)
        rows = [grid.flatten(0, 1)[:, -width:] for grid in grids]
        kept = [F.normalize(each[rng.permutation(len(each))[:share]].float()) for each in rows]
        tried = rng.permutation(len(grids))[:_EXAMPLES_TRIED].tolist() if len(grids) > 1 else []
        held_out = (_distance(grids[at], torch.cat(kept[:at] + kept[at + 1 :])) for at in tried)
        return cls(torch.cat(kept).half(), torch.tensor(max(held_out, default=_USUAL_DISTANCE) + _MARGIN))

    def distance(self, grid: Tensor) -> float:
        return _distance(grid, self.patches.float())

    def is_unfamiliar(self, distances: Sequence[float]) -> bool:
        """By the most familiar quarter of a file's tiles, since a slide shows more than its examples do."""
        return bool(np.quantile(distances, 0.25) > float(self.unfamiliar_from))


def _distance(grid: Tensor, patches: Tensor) -> float:
    """One minus the mean cosine with the nearest of `patches`, over a quarter of the grid."""
    own = F.normalize(grid[::2, ::2, -patches.shape[1] :].flatten(0, 1).float())
    return 1 - float((own @ patches.T).amax(1).mean())


def autocast(hardware: Hardware) -> torch.autocast:
    """The head is too small for fp16 to be worth scaling its gradients."""
    return torch.autocast(hardware.device.type, torch.bfloat16, hardware.dtype == torch.bfloat16)


class View(NamedTuple):
    """An example as the backbone saw it, in half precision."""

    pixels: Tensor  # [bands, height, width], normalised
    grid: Tensor  # [rows, columns, width]
    targets: Tensor  # [height, width]: places among the classes, or unmarked

    @property
    def patch(self) -> int:
        return len(self.targets) // len(self.grid)


class _Batches:
    """Random crops, half of them around an evenly drawn class, so that a rare one is learned too."""

    def __init__(self, views: Sequence[View], classes: int, rng: np.random.Generator) -> None:
        self._views = views
        self._rng = rng
        self._side = min(_CROP_SIDE, *(min(view.grid.shape[:2]) for view in views))
        self._fractions = [
            F.avg_pool2d((view.targets == torch.arange(classes)[:, None, None]).float(), view.patch)
            for view in views
        ]
        places = [
            np.concatenate(
                [
                    np.insert(np.argwhere(each[number].numpy()), 0, at, 1)
                    for at, each in enumerate(self._fractions)
                ]
            )
            for number in range(classes)
        ]
        self._of_classes = [each for each in places if len(each)]
        self._marked = np.concatenate(places)

    def _crop(self, places: np.ndarray) -> View:
        rng = self._rng
        side = self._side
        at, *centre = rng.choice(places).tolist()
        view = self._views[at]
        top, left = (
            min(max(each - int(rng.integers(side)), 0), most - side)
            for each, most in zip(centre, view.grid.shape, strict=False)
        )
        rows, columns = (slice(view.patch * each, view.patch * (each + side)) for each in (top, left))
        parts = [
            view.pixels[:, rows, columns].permute(1, 2, 0),
            view.grid[top : top + side, left : left + side],
            view.targets[rows, columns],
        ]
        is_mirrored = rng.integers(2)
        quarters = int(rng.integers(4))
        pixels, grid, targets = ((each.flip(1) if is_mirrored else each).rot90(quarters) for each in parts)
        return View(pixels.permute(2, 0, 1), grid, targets)

    def crops(self) -> list[Tensor]:
        pools = [self._of_classes[at] for at in self._rng.integers(len(self._of_classes), size=_CROPS // 2)]
        return list(map(torch.stack, zip(*map(self._crop, pools + [self._marked] * len(pools)), strict=True)))

    def patches(self) -> tuple[Tensor, Tensor]:
        """Marked patches from all over the examples, with their shares of each class."""
        places = self._rng.choice(self._marked, _LOOSE_PATCHES).tolist()
        return (
            torch.stack([self._views[at].grid[row, column] for at, row, column in places]),
            torch.stack([self._fractions[at][:, row, column] for at, row, column in places]),
        )


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy, plus the Dice loss of the classes that are there."""
    logarithms = logits.log_softmax(1)
    over = (0, 2, 3)
    truth = (targets[:, None] == torch.arange(logits.shape[1], device=targets.device)[:, None, None]).float()
    chances = logarithms.exp() * (targets != UNMARKED)[:, None]
    wanted = truth.sum(over)
    dice = (2 * (chances * truth).sum(over) + 1) / (chances.sum(over) + wanted + 1)
    return F.nll_loss(logarithms, targets.long(), ignore_index=UNMARKED) + (1 - dice)[wanted > 0].mean()


def _new_head(views: Sequence[View], classes: int) -> MaskHead:
    head = MaskHead(views[0].grid.shape[2], len(views[0].pixels), classes, views[0].patch)
    # The four pixels under one output start alike (ICNR), or a chequerboard would stay along every edge.
    for each in head.on_both[-2].parameters():
        each.data = each.data[:classes].repeat_interleave(len(each) // classes, 0)
    features = torch.cat([view.grid.flatten(0, 1)[:: 1 + len(views) // 8] for view in views]).float()
    pixels = torch.cat([view.pixels.flatten(1)[:, :: 1 + len(views)] for view in views], 1).float()
    head.mean = features.mean(0)
    head.std = features.std(0, correction=0) + 1e-3
    head.pixel_mean = pixels.mean(1)[:, None, None]
    head.pixel_std = pixels.std(1)[:, None, None] + 1e-2
    return head


@torch.enable_grad()
def fit_masks(
    views: Sequence[View],
    classes: int,
    steps: int,
    hardware: Hardware,
    advance: Advance,
    start: MaskHead | None = None,
) -> MaskHead:
    """Seeded. `start` is trained further, in place of a new head."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        device = hardware.device
        batches = _Batches(views, classes, np.random.default_rng(0))
        head = (start or _new_head(views, classes)).to(device).train()
        optimizer = torch.optim.AdamW(head.parameters(), _RATE, weight_decay=_DECAY, fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _RATE * min(
                10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2
            )
            pixels, grid, targets, patches, fractions = (
                each.to(device) for each in (*batches.crops(), *batches.patches())
            )
            gain, shift = (
                each.to(device)
                for each in (0.7 + 0.7 * torch.rand(_CROPS, 1, 1, 1), 0.3 * torch.randn(_CROPS, 1, 1, 1))
            )
            pixels = (pixels - head.pixel_mean) * gain + head.pixel_mean + shift * head.pixel_std
            with autocast(hardware):
                logits = head(pixels, grid)
                coarse = head.of_patches(patches)[:, :classes].float()
            optimizer.zero_grad()
            (_loss(logits, targets) - (coarse.log_softmax(1) * fractions).sum() / fractions.sum()).backward()
            optimizer.step()
            advance(1)
    return head.eval()


@torch.enable_grad()
def fit_pixels(head: MaskHead, views: Sequence[View]) -> PixelClassifier:
    """Seeded. Classes are drawn as often as they are marked, up to a limit that protects rare ones."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        marked = [view.targets != UNMARKED for view in views]
        every = 1 + sum(int(each.sum()) for each in marked) // 2**22
        values = torch.cat([view.pixels[:, own].T[::every] for view, own in zip(views, marked, strict=True)])
        targets = torch.cat(
            [view.targets[own][::every] for view, own in zip(views, marked, strict=True)]
        ).long()
        values = (values.float() - head.pixel_mean.flatten().cpu()) / head.pixel_std.flatten().cpu()
        weights = (_PIXELS_OF_A_CLASS / targets.bincount()).clamp(max=1)[targets]
        drawn = torch.multinomial(weights, _PIXEL_STEPS * _PIXELS_IN_A_STEP, replacement=True)
        network = PixelClassifier(values.shape[1], head.classes)
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        for step, rows in enumerate(drawn.split(_PIXELS_IN_A_STEP)):
            optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / _PIXEL_STEPS)
            optimizer.zero_grad()
            F.cross_entropy(network(values[rows]), targets[rows]).backward()
            optimizer.step()
    return network.to(head.mean.device)


class Votes(NamedTuple):
    """Class probabilities for one tile or image, at any size. They are stretched over the box."""

    box: Box
    classes: Tensor  # [classes, height, width]
    void: Tensor | None = None  # [1, height, width]: true where nothing is to get a class


def _block(box: Box, tiles: Sequence[Votes], classes: Tensor) -> Mask:
    left, top, right, bottom = box
    near = [tile for tile in tiles if tile.box[0] < right and tile.box[2] > left]
    if not near:
        return np.full((bottom - top, right - left), UNMARKED, np.uint8)

    def blended(planes: Iterable[Tensor]) -> Tensor:
        pairs = zip((tile.box for tile in near), planes, strict=True)
        return Stitched(box[2:], pairs).render(box, bottom - top, right - left)

    most, places = blended(tile.classes for tile in near).max(0)
    is_void = most.isnan()
    if any(tile.void is not None for tile in near):
        is_void |= blended(torch.zeros(1, 1, 1) if tile.void is None else tile.void for tile in near)[0] > 0.5
    return classes[places].masked_fill_(is_void, UNMARKED).numpy()


def mask_blocks(
    size: tuple[int, int], tiles: Iterable[Votes], classes: Sequence[int]
) -> Iterator[tuple[Box, Mask]]:
    """A file's mask in squares, row by row. The tiles come so too, and are dropped once they are passed."""
    (width, height) = size
    numbers = torch.tensor(classes, dtype=torch.uint8)
    held = list[Votes]()
    done = 0
    rows: Iterable[tuple[int, Iterable[Votes]]] = groupby(tiles, lambda tile: tile.box[1])
    for top, row in chain(rows, [(height + BLOCK, ())]):
        while done < height and done + BLOCK <= top:
            for left in range(0, width, BLOCK):
                box = left, done, min(left + BLOCK, width), min(done + BLOCK, height)
                yield box, _block(box, held, numbers)
            done += BLOCK
            held = [tile for tile in held if tile.box[3] > done]
        held += row


def joined(size: tuple[int, int], blocks: Iterable[tuple[Box, Values]], dtype: type = np.uint8) -> Values:
    whole: Values = np.empty(size[::-1], dtype)
    for (left, top, right, bottom), block in blocks:
        whole[top:bottom, left:right] = block
    return whole
