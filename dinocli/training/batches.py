"""Training batches: each step's images, and the random numbers of their crops and masks."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dinocli.data.cropping import CropBoxes, crop_boxes
from dinocli.data.decode.decoding import DecodeIssues
from dinocli.data.decoded import DecodedBatch, DecodedImages
from dinocli.data.image_set import Indices
from dinocli.data.loader import ImageOrder, Stream, generator
from dinocli.training.augment import AugmentParams, BatchSpec, Crops, ViewSpec, draw_params
from dinocli.training.masking import draw_mask_sizes, draw_masks

_TRIES = 10
# A crop's uniform draws: area and aspect for each try, then top, left and tilt.
DRAWS = 2 * _TRIES + 3
Floats = npt.NDArray[np.float64]


def random_boxes(draws: Floats, shapes: Indices, view: ViewSpec) -> tuple[Floats, Floats]:
    """The top left corners and the sides, [images, crops, 2] each, as RandomResizedCrop draws them."""
    shapes = shapes[:, None]
    height = shapes[..., :1]
    width = shapes[..., 1:]
    narrowest, widest = view.augmentation.aspect
    own_aspect = width / height if view.augmentation.follows_shape else 1
    least, most = view.scale
    areas = height * width * (least + (most - least) * draws[..., 0 : 2 * _TRIES : 2])
    ratios = own_aspect * narrowest * (widest / narrowest) ** draws[..., 1 : 2 * _TRIES : 2]

    # After the tries comes the largest box of an allowed shape, for a very long or very small image.
    sides = np.empty((*draws.shape[:2], 2, _TRIES + 1))
    sides[:, :, 0, :-1] = np.sqrt(areas / ratios)
    sides[:, :, 1, :-1] = np.sqrt(areas * ratios)
    sides[:, :, 0, -1:] = np.clip(width / (own_aspect * narrowest), 1, height)
    sides[:, :, 1, -1:] = np.clip(height * own_aspect * widest, 1, width)
    sides = sides.round()
    fits = ((sides > 0) & (sides <= shapes[..., None])).all(axis=2, keepdims=True)
    sides = np.take_along_axis(sides, fits.argmax(axis=3, keepdims=True), axis=3)[..., 0]
    return np.floor(draws[..., -3:-1] * (shapes - sides + 1)), sides


@dataclass(frozen=True)
class View:
    spec: ViewSpec  # at this step's size
    boxes: CropBoxes
    params: AugmentParams  # [images, crops, columns]
    masks: npt.NDArray[np.bool_] | None = None  # [images, crops, patches]


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step. All but the pixels is on the host."""

    step: int
    ids: Indices  # the images really used, after any bad file was replaced
    pixels: Tensor  # with `slots`, as in `DecodedBatch`
    slots: Indices
    views: dict[str, View]
    issues: Sequence[DecodeIssues] = ()
    first: int = 0  # where this rank's share starts in the step's whole batch

    def __len__(self) -> int:
        return len(self.ids)

    def crops(self, view: str, rows: slice = slice(None)) -> Crops:
        arrays = self.slots, self.views[view].boxes, self.views[view].params
        return Crops(*(torch.from_numpy(each[rows]) for each in arrays))


def crop_draws(spec: BatchSpec, step: int) -> dict[str, Floats]:
    rng = generator(spec.seed, Stream.GEOMETRY, step)
    return {name: rng.random((spec.size, view.count, DRAWS)) for name, view in spec.views.items()}


def draw_batch(spec: BatchSpec, step: int, images: DecodedBatch, share: slice) -> Batch:
    """Every rank draws for the whole batch and keeps its share, so the ranks cannot change a crop."""
    colours = generator(spec.seed, Stream.COLOUR, step)
    views = {}
    for number, (name, draws) in enumerate(crop_draws(spec, step).items()):
        view = spec.views[name].at(step)
        corners, sides = random_boxes(draws[share], images.shapes, view)
        may_tilt = ~view.augmentation.is_upright(np.arange(spec.size)[share, None])
        radians = (2 * draws[share, :, -1] - 1) * np.radians(view.augmentation.rotation) * may_tilt
        boxes = crop_boxes(images, corners + sides / 2, sides, radians, view.size)
        masks = None
        if view.masks:
            rng = generator(spec.seed, Stream.MASKS, step, number)
            grid = view.size // spec.patch_size
            masks = draw_masks(
                rng, grid, draw_mask_sizes(rng, view.masks, spec.size, view.count, grid**2), share
            )
        views[name] = View(view, boxes, draw_params(colours, view, spec.size, spec.bands)[share], masks)
    return Batch(step, images.ids, images.pixels, images.slots, views, images.issues, share.start)


def training_batches(
    decoded: DecodedImages,
    spec: BatchSpec,
    first_step: int = 0,
    share: slice | None = None,
    one_pass: Indices | None = None,
) -> Generator[Batch, None, None]:
    """The batches from one step on, without end; or one share of each. `one_pass` may repeat some rows."""
    share = share or slice(0, spec.size)
    images = decoded.images if one_pass is None else decoded.images.take(one_pass)
    rows = np.arange(len(images)) if one_pass is None else one_pass
    order = ImageOrder(spec.seed, len(images), spec.size, images.blocks())
    wanted = (rows[order.batch(step)[share]] for step in count(first_step))
    with closing(decoded.batches(wanted, share.stop - share.start)) as batches:
        for step, batch in enumerate(batches, first_step):
            yield draw_batch(spec, step, batch, share)
