"""A predictor of masks, learned or saved: which examples it sees, how it is tested, and its masks."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.api.answering import refusing_damage, save_to
from dinocli.api.query_scale import ExampleScale, at_the_examples_scale
from dinocli.data.annotations.mask_set import MaskSet, annotation_files
from dinocli.data.annotations.mask_values import UNMARKED, Mask
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Box, ImageSet, Indices
from dinocli.data.preprocessing import note_lost_detail, resize
from dinocli.data.tiles import bare_glass, for_stitching, into_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.kept import KeptWork, digest, settings_of, stamp_of
from dinocli.embedding.patches import Patches, patch_grid, patch_grids
from dinocli.embedding.setup import mixed_patch_embedder
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.iou import ious, overlap
from dinocli.files import Output, file_stamp
from dinocli.heads.masks import (
    ExamplePatches,
    MaskHead,
    View,
    Votes,
    blocks_to_mix,
    fit_masks,
    joined,
    mask_blocks,
)
from dinocli.options import Advance, Options, ProgressBar
from dinocli.reports.measurements import Scale, scale_of
from dinocli.weights.loading import Named
from dinocli.weights.model import tensors_of

_BYTES_OF_VIEWS = 2**30
_TURNS = ((False, 0), (True, 0), (True, 2), (False, 1))  # a mirror or not, and then quarter turns
STEPS, _PATCHES_FOR_STEPS = 500, 10 * 32 * 32  # for ten images; the steps go with the root of that
_FEWEST_STEPS, _MOST_STEPS = 0.3, 5  # times as many
_FOLDS, _SHARE_FOR_A_FOLD, _ENOUGH_FOR_ONE_FOLD = 3, 0.4, 60
_SAME_OBJECT = 0.45  # other exposures of a part had 0.5 to 0.8, and other images of five sets 0.4 at most
_BARE = 5  # grey levels of standard deviation, under which a tile shows nothing
_LEARNED = 10  # percent of IoU


def embedder_to_learn_with(names: Sequence[Named], options: Options, sets: Sequence[ImageSet]) -> Embedder:
    return mixed_patch_embedder(options, names, sets, blocks_to_mix)


def _network_input(embedder: Embedder, pixels: Tensor, grid: Tensor) -> Tensor:
    height, width = (embedder.model.patch_size * side for side in grid.shape[:2])
    return embedder.normalised(resize(pixels, height, width)[None])[0]


def _chosen(examples: MaskSet, most: int) -> Indices:
    """The rows of the tiles to learn from. Where there are too many, each class has its turn to give one."""
    tiles, places = examples.tiles, examples.tiles.places
    counts = examples.pixels
    if places:
        masks = (examples.mask(tiles.file_of(row), places.box(row)) for row in range(len(tiles)))
        counts = np.stack([np.bincount(mask.ravel(), minlength=UNMARKED + 1) for mask in masks])
    order = np.random.default_rng(0).permutation(len(tiles))
    turns = zip_longest(*(order[counts[order, number] > 0].tolist() for number in examples.classes))
    marked = [row for row in dict.fromkeys(chain.from_iterable(turns)) if row is not None]
    if len(marked) > most:
        log.info(
            f"Learning from {most:,} of the {len(marked):,} marked images or tiles, with rare classes first."
        )
    return np.sort(marked[:most])


def _views(
    examples: MaskSet, embedder: Embedder, progress: ProgressBar
) -> tuple[list[list[View]], list[tuple[int, Box]], int]:
    """Each chosen tile's views, the unturned first; its file and box; and how many could not be read."""
    model, blocks = embedder.model, embedder.features.blocks
    numbers = len(blocks) * model.width + (model.arch.channels + 1) * model.patch_size**2
    room = max(_BYTES_OF_VIEWS // (2 * numbers * math.prod(embedder.grid)), _FOLDS)
    tiles = examples.tiles.take(rows := _chosen(examples, room))
    places = torch.full((UNMARKED + 1,), UNMARKED, dtype=torch.uint8)
    places[examples.classes] = torch.arange(len(examples.classes), dtype=torch.uint8)
    found, seen, bad_files = [], [], BadFiles(len(tiles), embedder.decoding)
    with progress("Reading the examples", len(tiles)) as advance:
        for tile in patch_grids(embedder, tiles, advance, bad_files):
            file, views = examples.tiles.file_of(int(rows[tile.row])), list[View]()
            mask = torch.tensor(examples.mask(file, tile.box))
            for turn in _TURNS[: room // len(tiles)]:
                pixels, targets = (
                    (each.flip(1) if turn[0] else each).rot90(turn[1]) for each in (tile.pixels, mask)
                )
                grid = patch_grid(embedder, pixels) if views else tile.grid
                pixels = _network_input(embedder, pixels, grid).cpu()
                targets = F.interpolate(targets[None, None], pixels.shape[1:], mode="nearest-exact")[0, 0]
                views.append(View(pixels.half(), grid.half(), places[targets.long()]))
            if views := [view for view in views if (view.targets != UNMARKED).any()]:
                found.append(views)
                seen.append((file, tile.box))
    if not found:
        raise UserError("None of the examples that can be read has a marked pixel.")
    return found, seen, len(bad_files.reasons) + len(examples.tiles.uncut)


def _layout_cosines(planes: Iterable[Tensor]) -> Tensor:
    """How alike images are, place by place, in what sets each apart from the average one."""
    small = torch.stack([F.adaptive_avg_pool2d(each.float(), 8) for each in planes])
    small -= small.mean(0)
    rows = F.normalize((small / (small.std((0, 2, 3), keepdim=True) + 1e-6)).flatten(1))
    return rows @ rows.T


def _units(views: Sequence[View], groups: Indices, classes: int, are_tiles: bool) -> Indices:
    """A number that a group shares, and so do shots of one object: those alike in features and in masks."""
    from scipy.sparse.csgraph import connected_components

    is_linked = groups[:, None] == groups
    if not are_tiles:
        features = _layout_cosines(view.grid.permute(2, 0, 1) for view in views)
        masks = _layout_cosines(view.targets == torch.arange(classes)[:, None, None] for view in views)
        is_linked |= (features.minimum(masks) > _SAME_OBJECT).numpy()
    return np.asarray(connected_components(is_linked)[1])


def _folds(has_class: np.ndarray, units: Indices) -> Indices:
    """Deals out the files, or their groups, in the order of their rarest classes, so that each is spread."""
    names, units = np.unique(units, return_inverse=True)
    of_units = np.stack([has_class[units == unit].any(0) for unit in range(len(names))])
    rarest = np.where(of_units, np.argsort(np.argsort(of_units.sum(0))), len(names) + UNMARKED).min(1)
    return np.asarray(np.argsort(np.argsort(rarest, kind="stable"))[units] % _FOLDS)


def _overlaps(head: MaskHead, views: Iterable[View], is_known: np.ndarray, embedder: Embedder) -> np.ndarray:
    """[2, classes]. A class that the head was not taught is not asked of it."""
    classes, total = list(range(len(is_known))), np.zeros((2, len(is_known)), np.int64)
    for view in views:
        guess = head.probabilities(view.pixels, view.grid, embedder.hardware).max(0)[1].byte().numpy()
        truth = np.where(np.isin(view.targets, np.flatnonzero(is_known)), view.targets, np.uint8(UNMARKED))
        total += overlap(truth, guess, classes)
    return total


def _fitted(examples: MaskSet, embedder: Embedder, progress: ProgressBar) -> "Segmenter":
    """Short runs without a part of the examples each give the IoUs. The last goes on with all of them."""
    tiles, seen, skipped = _views(examples, embedder, progress)
    files, count = [file for file, _ in seen], len(examples.classes)
    has_class = np.stack(
        [np.bincount(views[0].targets.ravel(), minlength=UNMARKED)[:count] > 0 for views in tiles]
    )
    groups = examples.images.groups.codes[files].astype(np.int64)
    groups = np.where(groups >= 0, groups, -1 - np.array(files))
    units = _units([views[0] for views in tiles], groups, count, bool(examples.tiles.tiles))
    if (apart := len({*units})) < len({*groups}):
        log.info(
            f"Some examples look like shots of one object. They are held out together, in {apart} groups."
        )
    folds = _folds(has_class, units)
    length = math.sqrt(len(tiles) * math.prod(embedder.grid) / _PATCHES_FOR_STEPS)
    steps = round(STEPS * min(max(length, _FEWEST_STEPS), _MOST_STEPS))
    tests, short = range(folds.max() + 1 if folds.any() else 0), round(_SHARE_FOR_A_FOLD * steps)
    tests = tests[:1] if apart >= _ENOUGH_FOR_ONE_FOLD else tests
    head, overlaps, is_tested = None, np.zeros((2, count), np.int64), np.zeros(count, bool)

    def fit(is_used: np.ndarray, steps: int, advance: Advance, start: MaskHead | None = None) -> MaskHead:
        views = [view for at in np.flatnonzero(is_used) for view in tiles[at]]
        return fit_masks(views, count, steps, embedder.hardware, advance, start)

    with progress("Learning from the examples", steps + short * len(tests)) as advance:
        for fold in tests:
            head, is_known = fit(folds != fold, short, advance), has_class[folds != fold].any(0)
            overlaps += _overlaps(
                head, (tiles[at][0] for at in np.flatnonzero(folds == fold)), is_known, embedder
            )
            is_tested |= is_known & has_class[folds == fold].any(0)
        head = fit(folds >= 0, steps, advance, head)
    scores = held_out = np.where(is_tested, ious(overlaps), np.nan)
    if not is_tested.all():  # what it cannot draw even on its own examples was surely not learned
        own = (views[0] for views, has in zip(tiles, has_class, strict=True) if (has & ~is_tested).any())
        scores = np.where(is_tested, held_out, ious(_overlaps(head, own, np.ones(count, bool), embedder)))
    names = list(examples.names.values())
    facts = {
        "examples": len(set(files)),
        "skipped_examples": skipped,
        "iou": {
            name: None if np.isnan(each) else round(float(each), 1)
            for name, each in zip(names, held_out, strict=True)
        },
        "not_learned": [name for name, each in zip(names, scores, strict=True) if not each >= _LEARNED],
    }
    patches = ExamplePatches.of([views[0].grid for views in tiles], embedder.model.width)
    scale = ExampleScale.of(examples.images, seen, embedder.decoding)
    return Segmenter(embedder, head, examples.names, facts, patches, scale)


def quality_in_words(facts: dict[str, Any]) -> str:
    known = {name: each for name, each in facts["iou"].items() if each is not None}
    sentences = [f"Learned from {counted(facts['examples'], 'example')}."]
    if known:
        listed = ", ".join(f"{each:.0f}% for {_shown(name)}" for name, each in known.items())
        sentences.append(f"IoU on those held out: {listed} (mean {np.mean([*known.values()]):.0f}%).")
    if unknown := [_shown(name) for name in facts["iou"] if name not in known]:
        sentences.append(f"Too few examples show {abbreviate(unknown, 8)} to hold one out.")
    return " ".join(sentences)


def _shown(name: str) -> str:
    return f"class {name}" if name.isdecimal() else name


def names_of(settings: dict[str, Any]) -> dict[int, str]:
    return {int(number): name for number, name in settings["classes"].items()}


class Likeness(NamedTuple):
    """Of a tile to the examples."""

    distance: float
    is_bare: bool


@dataclass
class Segmenter:
    embedder: Embedder
    head: MaskHead
    names: dict[int, str]  # by their numbers in a mask
    facts: dict[str, Any]  # how it was learned and tested, as `predict` reports it
    patches: ExamplePatches | None  # a predictor before version 3 has neither
    scale: ExampleScale | None

    @classmethod
    def learned(cls, examples: MaskSet, embedder: Embedder, progress: ProgressBar, work: Path) -> "Segmenter":
        """It is kept in `work`, so that a command that was stopped does not learn again."""
        images, kept = examples.images, KeptWork(work / "head.sqlite")
        stamps = [stamp_of(images, row) for row in range(len(images))]
        stamps += map(file_stamp, annotation_files(images))
        key = digest([settings_of(embedder), stamps, examples.pixels.tolist(), examples.names])
        if (settings := kept.get([f"{key} settings"])) and (tensors := kept.tensors(key)):
            return cls._restored(embedder, tensors, json.loads(*settings.values()))
        learned = _fitted(examples, embedder, progress)
        kept.put_tensors(key, learned._tensors)
        kept.put({f"{key} settings": json.dumps(learned._settings).encode()})
        return learned

    @classmethod
    def saved(cls, embedder: Embedder) -> "Segmenter":
        saved = embedder.model.saved_head
        assert saved is not None
        with refusing_damage(embedder.model):
            segmenter = cls._restored(embedder, saved.tensors, saved.settings)
            quality_in_words(segmenter.facts)
            pixels = torch.zeros(8, 8, embedder.model.arch.channels, dtype=torch.uint8)
            grid = torch.zeros(2, 2, len(embedder.features.blocks) * embedder.model.width)
            segmenter.probabilities(pixels, grid)
            if segmenter.patches:
                segmenter.patches.distance(grid)
        return segmenter

    @classmethod
    def _restored(
        cls, embedder: Embedder, tensors: dict[str, Tensor], settings: dict[str, Any]
    ) -> "Segmenter":
        names, model = names_of(settings), embedder.model
        with torch.device("meta"):
            head = MaskHead(len(tensors["mean"]), model.arch.channels, len(names), model.patch_size)
        head.load_state_dict({name: tensors[name] for name in head.state_dict()}, assign=True)
        patches, scale = None, None
        if "scale" in settings:
            patches = ExamplePatches(tensors["patches"], tensors["unfamiliar_from"])
            scale = ExampleScale(**settings["scale"])
        return cls(
            embedder, head.to(embedder.hardware.device).eval(), names, settings["facts"], patches, scale
        )

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.head) | (tensors_of(self.patches) if self.patches else {})

    @property
    def _settings(self) -> dict[str, Any]:
        return {"classes": self.names, "facts": self.facts} | (
            {"scale": asdict(self.scale)} if self.scale else {}
        )

    def save(self, out: Output) -> None:
        save_to(out, self.embedder, "masks", self._tensors, self._settings)

    def report(self) -> None:
        log.info(quality_in_words(self.facts))
        if missed := self.facts["not_learned"]:
            log.warning(
                f"Not learned, with an IoU under {_LEARNED}%: {abbreviate(map(_shown, missed), 8)}. Mark "
                "more examples, and for small things raise --size or give --tile."
            )

    def probabilities(self, pixels: Tensor, grid: Tensor) -> Tensor:
        return self.head.probabilities(
            _network_input(self.embedder, pixels, grid), grid, self.embedder.hardware
        )

    def likeness(self, tile: Patches) -> Likeness:
        distance = self.patches.distance(tile.grid) if self.patches else math.nan
        return Likeness(distance, float(tile.pixels[::4, ::4].float().std(correction=0)) < _BARE)

    def is_unfamiliar(self, tiles: Sequence[Likeness]) -> bool | None:
        """Bare tiles count only if there are no others, since most of a slide may be glass."""
        judged = [each for each in tiles if not each.is_bare] or tiles
        return self.patches.is_unfamiliar([each.distance for each in judged]) if self.patches else None

    def cut(self, images: ImageSet, silent: bool = False) -> ImageSet:
        """Into the tiles that were asked for or stored, or else as the examples' scale needs."""
        decoding = for_stitching(self.embedder.decoding)
        images = into_tiles(images, decoding, silent=silent)
        if self.scale and self.patches and not images.tiles and decoding.tiling.size is None:
            images = at_the_examples_scale(images, self.scale, self.embedder, self.head, self.patches)
        if not silent:
            note_lost_detail(images, decoding, self.embedder.frame)
        return images

    def _void(self, tile: Patches, scale: Scale) -> Tensor | None:
        void, pixels = tile.nodata, tile.pixels
        decoding = self.embedder.decoding
        if scale.slide_mpp and pixels.shape[2] == 3 and not decoding.tiling.keeps_blank:
            height, width = (max(side * 1024 // max(1024, *pixels.shape), 1) for side in pixels.shape[:2])
            # What a scanner left out is drawn white, so it counts as glass.
            void = bare_glass(
                resize(pixels, height, width).numpy(), scale.slide_mpp * (tile.box[2] - tile.box[0]) / width
            )
        return None if void is None or not void.any() else torch.from_numpy(void)[None]

    def blocks(
        self, size: tuple[int, int], tiles: Iterable[Patches], scale: Scale
    ) -> Iterator[tuple[Box, Mask]]:
        """One file's mask. Two rows of a slide's tiles are held at a time, in half precision."""
        votes = (
            Votes(tile.box, self.probabilities(tile.pixels, tile.grid).half(), self._void(tile, scale))
            for tile in tiles
        )
        return mask_blocks(size, votes, list(self.names))

    def answer(self, tiles: ImageSet) -> dict[str, Any]:
        """For one file."""
        if tiles.file_of(0) != tiles.file_of(len(tiles) - 1):
            raise UserError("That is several images. dinocli.predict writes a mask for each.")
        first = next(rest := patch_grids(self.embedder, tiles, lambda _: None))
        likenesses = []

        def measured() -> Iterator[Patches]:
            for tile in chain([first], rest):
                likenesses.append(self.likeness(tile))
                yield tile

        scale = scale_of(tiles, 0, self.embedder.decoding)
        mask = joined(first.file_size, self.blocks(first.file_size, measured(), scale))
        return {"mask": mask, "classes": self.names, "unfamiliar": self.is_unfamiliar(likenesses)}
