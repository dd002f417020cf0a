"""Which marks are held out together, and which examples contradict the others."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.annotations.mask_values import UNMARKED
from dinocli.data.image_set import Box, Indices
from dinocli.heads.masks import View
from dinocli.heads.probe import assign_folds, rarest_of

FOLDS = 3
_SAME_OBJECT = 0.45  # other exposures of a part had 0.5 to 0.8, and other images of five sets 0.4 at most
_LARGEST_PLAN = 2048  # pixels on a side
_BLOCKS = 4  # on a side
# The limits of the test for swapped class numbers. At -0.5 and 0.5, it refused some sets that were right.
_FEWEST_PATCHES = 3
_OPPOSITE = -0.7
_MUCH_NEARER = 0.4


def _layout_cosines(planes: Iterable[Tensor]) -> Tensor:
    """How alike images are, place by place, in what sets each apart from the average one."""
    small = torch.stack([F.adaptive_avg_pool2d(each.float(), 8) for each in planes])
    small -= small.mean(0)
    rows = F.normalize((small / (small.std((0, 2, 3), keepdim=True) + 1e-6)).flatten(1))
    return rows @ rows.T


def units_of_files(views: Sequence[View], groups: Indices, classes: int, are_tiles: bool) -> Indices:
    """A number that a group shares, and so do shots of one object: those alike in features and in masks."""
    from scipy.sparse.csgraph import connected_components

    is_linked = groups[:, None] == groups
    if not are_tiles:
        features = _layout_cosines(view.grid.permute(2, 0, 1) for view in views)
        masks = _layout_cosines(view.targets == torch.arange(classes)[:, None, None] for view in views)
        is_linked |= (features.minimum(masks) > _SAME_OBJECT).numpy()
    return np.asarray(connected_components(is_linked)[1])


def folds_of_units(has_class: np.ndarray, units: Indices) -> Indices:
    """Deal out the units in the order of their rarest classes, so that each class is in every fold."""
    of_units = np.stack([has_class[units == unit].any(0) for unit in range(units.max() + 1)])
    order = rarest_of(of_units).argsort(kind="stable").argsort()
    return assign_folds(order[units], units, FOLDS)


def folds_of_places(views: Sequence[View], boxes: Sequence[Box], classes: int) -> tuple[list[Tensor], str]:
    """Each pixel's fold, where there is only one scene, and what is held out: "shapes" or "blocks".

    The marks are laid out on one plan, so that tiles which overlap, and a stack's slices, agree.
    """
    from scipy import ndimage

    ends = np.array(boxes)
    corner = ends[:, :2].min(0)
    extent = ends[:, 2:].max(0) - corner
    scale = min(_LARGEST_PLAN / extent.max(), 1)
    is_marked, is_seen = np.zeros((2, *np.ceil(extent * scale).astype(int)[::-1]), bool)
    places = []
    for view, box in zip(views, ends, strict=True):
        columns, rows = (
            ((np.linspace(box[axis], box[axis + 2], count, endpoint=False) - corner[axis]) * scale).astype(
                int
            )
            for axis, count in enumerate(view.targets.shape[::-1])
        )
        places.append(np.ix_(rows, columns))
        np.logical_or.at(is_marked, places[-1], (view.targets != UNMARKED).numpy())
        is_seen[places[-1]] = True
    are_shapes = 2 * is_marked.sum() < is_seen.sum()
    if are_shapes:  # the plan may be finer than the views, which leaves gaps in it
        units = ndimage.label(ndimage.binary_dilation(is_marked, iterations=2))[0] - 1
    else:
        rows, columns = (np.arange(side) * _BLOCKS // side for side in is_marked.shape)
        units = rows[:, None] * _BLOCKS + columns
    has_class = np.zeros((units.max() + 1, classes), bool)
    for view, place in zip(views, places, strict=True):
        is_own = (view.targets != UNMARKED).numpy()
        has_class[units[place][is_own], view.targets.numpy()[is_own]] = True
    folds = folds_of_units(has_class, np.arange(len(has_class)))
    return [
        torch.from_numpy(folds[units[place]]).byte() for place in places
    ], "shapes" if are_shapes else "blocks"


def _class_means(views: Sequence[View], files: Sequence[int], classes: int) -> dict[int, Tensor]:
    """For each file, [classes, width]: the mean of the patches that a class fills, or NaN for too few."""
    sums: dict[int, Tensor] = {}
    for view, file in zip(views, files, strict=True):
        shares = F.avg_pool2d((view.targets == torch.arange(classes)[:, None, None]).float(), view.patch)
        features = F.pad(view.grid.flatten(0, 1).float(), (0, 1), value=1)
        sums[file] = (shares.flatten(1) > 0.75).float() @ features + sums.get(file, 0)
    return {
        file: each[:, :-1] / each[:, -1:].masked_fill(each[:, -1:] < _FEWEST_PATCHES, torch.nan)
        for file, each in sums.items()
    }


def contradicted(views: Sequence[View], files: Sequence[int], classes: int) -> list[int]:
    """The files whose class numbers mean other classes than they do in most files."""
    by_file = _class_means(views, files, classes)
    means = torch.stack(list(by_file.values()))
    is_there = ~means[..., 0].isnan()
    is_wrong = torch.zeros(len(means), dtype=torch.bool)
    for one, other in combinations(range(classes), 2):
        # Where an image has both classes, the way from one to the other should point as in other images.
        if len(both := (is_there[:, one] & is_there[:, other]).nonzero()[:, 0]) > 1:
            ways = F.normalize(means[both, one] - means[both, other])
            cosines = ways @ ways.T
            usual = cosines[(cosines > -_OPPOSITE).sum(1).argmax()]
            is_wrong[both[usual < _OPPOSITE]] = True
    if not is_wrong.any():  # a class may also look just like another class of the other images
        for number in range(classes):
            apart = torch.cdist(means[None, :, number], means.transpose(0, 1))  # [classes, files, files]
            apart.diagonal(dim1=1, dim2=2).fill_(torch.nan)
            usual = apart.nanmedian(2).values.nan_to_num(torch.inf)
            is_wrong |= (
                (usual.amin(0) < _MUCH_NEARER * usual[number])
                & usual[number].isfinite()
                & (is_there[:, number].sum() > 2)
            )
    return [file for file, wrong in zip(by_file, is_wrong, strict=True) if wrong]
