"""The head for objects: a heat map of centres, with each object's size, class and pixels (as in CenterNet).

Places and sizes here are in cells, of which four lie along a patch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinocli.hardware import Hardware
from dinocli.heads.masks import autocast, convolution
from dinocli.model.muon import Muon
from dinocli.options import Advance

CELLS = 4
# The planes of a network's output. The classes' logits follow in those of the whole head.
HEAT = 0
OFFSET = slice(1, 3)  # from a cell to its object's centre, in usual sizes
LOG_SIZE = slice(3, 5)
INSIDE = 5
_PLANES = 6
# The columns of a detection: x, y, width, height, and then these.
CONFIDENCE = 4
CLASS = 5
CLASS_CONFIDENCE = 6
NO_FOLD = 255  # a cell that was not marked

_PIXELS_ALONG_A_PATCH = 2 * CELLS
WIDTHS = (32, 48, 96)  # at the size of a cell, of two, and of a patch
CROP_SIDE = 10  # patches
_CROPS = 8
_FEATURES_DROPPED = 0.5
_CROPS_WITHOUT_FEATURES = 0.25
_MOST_WEIGHT = 4
_WEIGHT_OF_BOXES = 2.5
_RATE = 6e-3
_MUON_RATE = 4e-3
_MOST_PEAKS = 4096  # of a tile. Only an even heat has more, since every cell of it is a summit.
_RIDGE = 2
_SHARPNESS = 6  # turns the ridge regression's scores into logits


def _enlarged(planes: Tensor, times: int = 2) -> Tensor:
    larger: Tensor = F.interpolate(planes, scale_factor=times, mode="bilinear")
    return larger


def small_pixels(pixels: Tensor, grid: Tensor) -> Tensor:
    """The normalised pixels at the size at which the head reads them."""
    size = [_PIXELS_ALONG_A_PATCH * side for side in grid.shape[1:3]]
    smaller: Tensor = F.interpolate(pixels, size, mode="bilinear", antialias=True)
    return smaller


class CentreNetwork(nn.Module):
    """A small U-Net on the pixels, with the patches' features joined in at its bottom."""

    def __init__(self, width: int, bands: int, widths: Sequence[int]) -> None:
        super().__init__()
        fine, middle, coarse = widths
        self.on_patches = nn.Linear(width, coarse, bias=False)
        self.norm = nn.BatchNorm2d(coarse)
        self.to_fine = nn.Sequential(convolution(bands, 16, stride=2), convolution(16, fine))
        self.to_middle = convolution(fine, middle, stride=2)
        self.to_coarse = convolution(middle, coarse, stride=2)
        self.context = nn.ModuleList([convolution(coarse, coarse), convolution(coarse, coarse, 2)])
        self.from_coarse = nn.Conv2d(coarse, _PLANES + middle, 1)
        self.from_middle = nn.Sequential(convolution(middle, middle), nn.Conv2d(middle, fine, 1))
        self.from_fine = convolution(fine, fine)
        self.out = nn.Conv2d(fine, _PLANES, 1)
        assert self.out.bias is not None
        self.out.bias.data[HEAT] = -3  # most cells are no centre

    def forward(self, pixels: Tensor, features: Tensor) -> Tensor:
        fine = self.to_fine(pixels.contiguous(memory_format=torch.channels_last))
        middle = self.to_middle(fine)
        coarse = F.gelu(self.norm(self.on_patches(features).permute(0, 3, 1, 2)))
        if self.training:  # or the pixels' layers would learn little
            coarse = coarse * (torch.rand(len(coarse), 1, 1, 1) > _CROPS_WITHOUT_FEATURES).to(coarse)
        coarse = coarse + self.to_coarse(middle)
        for layer in self.context:
            coarse = coarse + layer(coarse)
        coarse = self.from_coarse(coarse)
        middle = self.from_middle(middle + _enlarged(coarse[:, _PLANES:]))
        planes: Tensor = self.out(self.from_fine(fine + _enlarged(middle))).float()
        return planes + 0.3 * _enlarged(coarse[:, :_PLANES].float(), CELLS)


class ObjectHead(nn.Module):
    """The mean of several networks. Each was tested on one fold of the examples before it learned that."""

    mean: Tensor
    std: Tensor
    pixel_mean: Tensor
    pixel_std: Tensor
    usual_size: Tensor

    def __init__(self, width: int, bands: int, classes: int, networks: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.widths = widths
        self.mean = nn.Buffer(torch.zeros(width))
        self.std = nn.Buffer(torch.ones(width))
        self.pixel_mean = nn.Buffer(torch.zeros(bands, 1, 1))
        self.pixel_std = nn.Buffer(torch.ones(bands, 1, 1))
        self.usual_size = nn.Buffer(torch.ones(()))
        self.networks = nn.ModuleList(CentreNetwork(width, bands, widths) for _ in range(networks))
        self.classifier = nn.Linear(width, classes)

    def standardised(self, small: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
        return (small - self.pixel_mean) / self.pixel_std, (grid - self.mean) / self.std

    def forward(self, pixels: Tensor, grid: Tensor) -> Tensor:
        """Normalised pixels, and their patches as [images, rows, columns, width] → the planes."""
        return planes_of(
            list(self.networks), self.classifier, *self.standardised(small_pixels(pixels, grid), grid)
        )


def planes_of(
    networks: Sequence[nn.Module], classifier: nn.Module, pixels: Tensor, features: Tensor
) -> Tensor:
    """[images, planes, height, width], where the heat is a probability."""
    outputs = torch.stack([network(pixels, features) for network in networks])
    classes = _enlarged(classifier(features).float().permute(0, 3, 1, 2), CELLS)
    return torch.cat([outputs[:, :, :1].sigmoid().mean(0), outputs[:, :, 1:].mean(0), classes], 1)


def voted_centres(planes: Tensor, usual_size: Tensor) -> Tensor:
    """[images, 2, height, width]: the x and y of the centre that each cell points to."""
    ys, xs = (torch.arange(side, device=planes.device) + 0.5 for side in planes.shape[2:])
    offsets = planes[:, OFFSET] * usual_size
    return torch.stack([xs + offsets[:, 0], ys[:, None] + offsets[:, 1]], 1)


def are_one_object(first: Tensor, second: Tensor) -> Tensor:
    """[..., first, second]: whether two detections have about the same centre and the same size."""
    found = []
    for axis in (0, 1):
        one, other = first[..., :, None, axis + 2], second[..., None, :, axis + 2]
        distances = (first[..., :, None, axis] - second[..., None, :, axis]).abs()
        found.append((distances < 0.3 * (one * other).sqrt()) & (one < 2 * other) & (other < 2 * one))
    return found[0] & found[1]


def _peaks(heat: Tensor) -> Tensor:
    """The heat where it has a summit, and 0 elsewhere."""
    smooth = F.avg_pool2d(heat, 3, 1, 1) + 0.01 * heat
    return F.max_pool2d(heat, 3, 1, 1) * (smooth >= F.max_pool2d(smooth, 3, 1, 1))


def detections(planes: Tensor, usual_size: Tensor, most: int) -> Tensor:
    """[images, most, 7], the most confident first. Rows that are no object have a confidence of 0.

    It has only operators that ONNX has too, and no shape that depends on the values.
    """
    heat = planes[:, :1]
    confidence, places = F.pad(_peaks(heat).flatten(1), (0, most)).topk(most)
    # The nine cells around a peak vote.
    votes = torch.cat(
        [voted_centres(planes, usual_size), planes[:, LOG_SIZE], planes[:, _PLANES:].softmax(1)], 1
    )
    weights = heat.square() + 1e-6
    means = (F.avg_pool2d(votes * weights, 3, 1, 1) / F.avg_pool2d(weights, 3, 1, 1)).flatten(2)
    places = places * (confidence > 0)
    values = means.gather(2, places[:, None].expand(-1, means.shape[1], -1)).mT
    boxes = torch.cat([values[..., :2], usual_size * values[..., 2:4].clamp(-4, 4).exp()], 2)
    order = torch.arange(most, device=planes.device)
    is_double = (are_one_object(boxes, boxes) & (order[:, None] < order)).float().amax(1)
    class_confidence, classes = values[..., 4:].max(2)
    rest = torch.stack([confidence * (1 - is_double), classes.float(), class_confidence], 2)
    return torch.cat([boxes, rest], 2)


def confident_detections(planes: Tensor, usual_size: Tensor, threshold: float) -> Tensor:
    """[objects, 7] for one image's planes."""
    most = int((_peaks(planes[None, :1]) > threshold).sum())
    found = detections(planes[None], usual_size, min(most + 1, _MOST_PEAKS))[0]
    return found[found[:, CONFIDENCE] > threshold]


class View(NamedTuple):
    """An example as the backbone saw it, with what the networks should make of it."""

    pixels: Tensor  # [bands, height, width], from `small_pixels`
    grid: Tensor  # [rows, columns, width]
    objects: Tensor  # [objects, 5]: x, y, width, height and class. A point's size is 0.
    folds: Tensor  # [height, width] in cells: the fold that holds each out
    owners: Tensor  # [height, width]: the object whose outline covers each cell, or -1
    inside: Tensor  # [height, width]: the share of each cell within an outline, or NaN if that is not known


class _Targets(NamedTuple):
    heat: Tensor
    heat_weights: Tensor
    weights: Tensor  # of the cells that learn an object's centre. Each object's add up to 1 or 2.
    size_weights: Tensor
    boxes: Tensor  # [4, height, width]: the offsets and the logarithms of the sizes
    inside: Tensor
    folds: Tensor

    def stacked(self) -> Tensor:
        return torch.cat([each.float().reshape(-1, *self.heat.shape) for each in self])

    @classmethod
    def unstacked(cls, maps: Tensor) -> "_Targets":
        return cls(maps[:, 0], maps[:, 1], maps[:, 2], maps[:, 3], maps[:, 4:8], maps[:, 8], maps[:, 9])


def _targets(view: View, usual_size: float) -> Tensor:
    ys, xs = (torch.arange(side) + 0.5 for side in view.folds.shape)
    heat, weights = torch.zeros(2, len(ys), len(xs))
    nearest = torch.full((len(ys), len(xs)), -1)
    sizes = torch.where(view.objects[:, 2:4] > 0, view.objects[:, 2:4], usual_size)
    for number, (x, y, width, height) in enumerate(torch.cat([view.objects[:, :2], sizes], 1).tolist()):
        rows, columns = (
            slice(max(int(centre - side / 2) - 2, 0), int(centre + side / 2) + 3)
            for centre, side in ((y, height), (x, width))
        )
        across = (xs[columns] - x) / max(width / 7, 0.6)
        down = (ys[rows, None] - y) / max(height / 7, 0.6)
        bump = (-(across.square() + down.square()) / 2).exp()
        bump /= bump.max()
        weight = bump.sqrt() * (bump > 0.05)
        wins = bump > heat[rows, columns]
        heat[rows, columns][wins] = bump[wins]
        weights[rows, columns][wins] = (weight / weight.sum())[wins]
        nearest[rows, columns][wins] = number
    # Every cell of an outline points to its centre, which is what parts objects that touch.
    is_owned = view.owners >= 0
    owners = torch.where(is_owned, view.owners, nearest)
    weights = weights * (owners == nearest)
    size_weights = weights * F.pad(view.objects[:, 2] > 0, (0, 1))[owners]
    weights[is_owned] += 1 / view.owners[is_owned].bincount()[view.owners[is_owned]]
    own = F.pad(torch.cat([view.objects[:, :2], (sizes / usual_size).log()], 1), (0, 0, 0, 1))[owners]
    offsets = torch.stack([own[..., 0] - xs, own[..., 1] - ys[:, None]]) / usual_size
    boxes = torch.cat([offsets, own[..., 2:].permute(2, 0, 1)])
    # A small object has few cells, so each counts for more.
    heat_weights = 1 + heat.sqrt() * ((-own[..., 2:].sum(2)).exp().clamp(1, _MOST_WEIGHT) - 1)
    return _Targets(heat, heat_weights, weights, size_weights, boxes, view.inside, view.folds).stacked()


def _loss(planes: Tensor, wanted: _Targets, fold: int) -> Tensor:
    is_taught = (wanted.folds != fold) & (wanted.folds != NO_FOLD)
    # The quality focal loss, which weighs each cell by its error.
    entropy = F.binary_cross_entropy_with_logits(planes[:, HEAT], wanted.heat, reduction="none")
    focal = wanted.heat_weights * entropy * (planes[:, HEAT].sigmoid() - wanted.heat).square()
    loss = 4 * (focal * is_taught).sum() / ((wanted.heat * is_taught).sum() + 10)
    offsets = ((planes[:, OFFSET] - wanted.boxes[:, :2]).abs() / wanted.boxes[:, 2:].exp()).sum(1)
    sizes = (planes[:, LOG_SIZE] - wanted.boxes[:, 2:]).abs().sum(1)
    for errors, weights in ((2 * offsets, wanted.weights), (sizes, wanted.size_weights)):
        loss = loss + _WEIGHT_OF_BOXES * (errors * weights * is_taught).sum() / (
            (weights * is_taught).sum() + 1
        )
    is_known = is_taught & ~wanted.inside.isnan()
    inside = wanted.inside.nan_to_num()
    entropy = F.binary_cross_entropy_with_logits(planes[:, INSIDE], inside, reduction="none")
    return loss + (entropy * is_known).sum() / ((inside * is_known).sum() + 100)


def folds_at(view: View, centres: Tensor) -> Tensor:
    limits = torch.tensor(view.folds.shape[::-1]) - 1
    x, y = centres[:, :2].long().clamp(min=0).minimum(limits).T
    return view.folds[y, x]


class Fitter:
    """Fits a head's parts, each without one fold. It standardises the views' features in place."""

    def __init__(self, views: Sequence[View], classes: int, networks: int, usual_size: float) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.head = head = ObjectHead(
                views[0].grid.shape[2], len(views[0].pixels), classes, networks, WIDTHS
            )
        every = 1 + len(views) // 4
        features = torch.cat([view.grid.flatten(0, 1)[::every] for view in views]).float()
        pixels = torch.cat([view.pixels.flatten(1)[:, ::every] for view in views], 1).float()
        head.mean = features.mean(0)
        head.std = features.std(0, correction=0) + 1e-3
        head.pixel_mean = pixels.mean(1)[:, None, None]
        head.pixel_std = pixels.std(1)[:, None, None] + 1e-2
        head.usual_size = torch.tensor(usual_size)
        self._views = views
        self._parts = []
        centres = []
        for view in views:
            small, features = head.standardised(view.pixels, view.grid)
            view.pixels.copy_(small)
            view.grid.copy_(features)
            places = 2 * view.objects[:, :2] / torch.tensor(view.folds.shape[::-1]) - 1
            planes = features.permute(2, 0, 1)[None]
            centres.append(F.grid_sample(planes, places[None, None], "bilinear", "border", False)[0, :, 0].T)
            self._parts.append(_padded(view, _targets(view, usual_size)))
        self._centre_features = torch.cat(centres)
        self._objects = torch.cat([F.pad(view.objects, (0, 1), value=at) for at, view in enumerate(views)])
        self._folds = torch.cat([folds_at(view, view.objects) for view in views])

    def classifier(self, fold: int = NO_FOLD) -> nn.Linear:
        """Ridge regression on the features at the centres. With few objects, it beats the networks."""
        count, width = self.head.classifier.weight.shape
        layer = nn.utils.skip_init(nn.Linear, width, count).requires_grad_(False)
        is_taught = (self._folds != fold) & (self._folds != NO_FOLD)
        features = self._centre_features[is_taught]
        classes = self._objects[is_taught, 4].long()
        targets = F.one_hot(classes, count).float()
        weights = targets.sum(0)[classes, None] ** -0.5  # a rare class counts for more, but not for as much
        weights /= weights.mean()
        mean, prior = ((each * weights).mean(0).nan_to_num() for each in (features, targets))
        weighted = (features - mean) * weights
        gram = weighted.T @ (features - mean) + _RIDGE * width * torch.eye(width)
        solved = torch.linalg.solve(gram, weighted.T @ (targets - prior))
        layer.weight.copy_(_SHARPNESS * solved.T)
        layer.bias.copy_(_SHARPNESS * (prior - mean @ solved))
        return layer  # type: ignore[no-any-return]

    def _batch(self, pools: list[np.ndarray], taught: list[int], rng: np.random.Generator) -> list[Tensor]:
        """Three crops in four are around an object of an evenly drawn class, and the rest are anywhere."""
        crops = []
        for number in range(_CROPS):
            if pools and number % 4:
                x, y, *_, at = rng.choice(pools[rng.integers(len(pools))])
                pixels, grid, maps = self._parts[int(at)]
                corner = np.array([y, x]) // CELLS - rng.integers(1, CROP_SIDE - 1, 2)
            else:
                pixels, grid, maps = self._parts[rng.choice(taught)]
                corner = rng.integers(np.array(grid.shape[:2]) - CROP_SIDE + 1)
            top, left = corner.clip(0, np.array(grid.shape[:2]) - CROP_SIDE).astype(int).tolist()
            cut = [
                planes[:, size * top : size * (top + CROP_SIDE), size * left : size * (left + CROP_SIDE)]
                for planes, size in ((pixels, _PIXELS_ALONG_A_PATCH), (maps, CELLS))
            ]
            crops.append((*cut, grid[top : top + CROP_SIDE, left : left + CROP_SIDE]))
        return list(map(torch.stack, zip(*crops, strict=True)))

    @torch.enable_grad()
    def fit_network(self, number: int, fold: int, steps: int, hardware: Hardware, advance: Advance) -> None:
        """Train that network further, without the fold. It is seeded. Muon needs fewer steps than AdamW."""
        device = hardware.device
        network = self.head.networks[number].to(device).to(memory_format=torch.channels_last).train()
        objects = self._objects[(self._folds != fold) & (self._folds != NO_FOLD)].numpy()
        pools = [objects[objects[:, 4] == each] for each in np.unique(objects[:, 4])]
        taught = [at for at, view in enumerate(self._views) if (view.folds != fold).any()]
        matrices = {
            name: each
            for name, each in network.named_parameters()
            if each.ndim == 2 or each.shape[2:] == (3, 3)
        }
        rest = [each for name, each in network.named_parameters() if name not in matrices]
        adam = torch.optim.AdamW(rest, _RATE, weight_decay=0.05, fused=True)
        dtype = torch.bfloat16 if hardware.dtype == torch.bfloat16 else torch.float32
        muon = Muon(matrices, dtype)
        is_finite = torch.tensor(True, device=device)
        rng = np.random.default_rng([number, fold])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(number + fold)
            for step in range(steps):
                pixels, maps, features = (each.to(device) for each in self._batch(pools, taught, rng))
                gain = 0.75 + 0.5 * torch.rand(_CROPS, 1, 1, 1)
                pixels = pixels * gain.to(device) + 0.2 * torch.randn(_CROPS, 1, 1, 1).to(device)
                kept = torch.rand(_CROPS, 1, 1, features.shape[3]) > _FEATURES_DROPPED
                features = features.to(dtype) * (kept / (1 - _FEATURES_DROPPED)).to(device, dtype)
                with autocast(hardware):
                    planes = network(pixels, features)
                network.zero_grad()
                _loss(planes, _Targets.unstacked(maps), fold).backward()
                share = min(20 * (step + 1) / steps, 1, 1.5 * (1 - step / steps))
                adam.param_groups[0]["lr"] = _RATE * share
                adam.step()
                with torch.no_grad():
                    muon.step(dict.fromkeys(matrices, is_finite * (_MUON_RATE * share)), is_finite)
                advance(1)
        network.eval()


def _padded(view: View, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels, the features and the targets, enlarged to hold a crop by cells that are not marked."""
    down, across = (max(CROP_SIDE - side, 0) for side in view.grid.shape[:2])
    if not (down or across):
        return view.pixels, view.grid, maps
    larger = F.pad(maps, (0, CELLS * across, 0, CELLS * down))
    larger[-1] = F.pad(maps[-1], (0, CELLS * across, 0, CELLS * down), value=NO_FOLD)
    pixels = F.pad(view.pixels, (0, _PIXELS_ALONG_A_PATCH * across, 0, _PIXELS_ALONG_A_PATCH * down))
    return pixels, F.pad(view.grid, (0, 0, 0, across, 0, down)), larger
