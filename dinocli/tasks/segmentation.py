"""Masks: a class for every pixel, with the areas and the objects that follow from them."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageSequence
from torch import Tensor

from dinocli.data.annotations.mask_layouts import find_mask_set, is_mask_set
from dinocli.data.annotations.mask_set import MaskSet, numbered_name
from dinocli.data.annotations.mask_values import NAMES_FILE, UNMARKED, Mask
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.image_set import Box, ImageSet
from dinocli.data.preprocessing import note_lost_detail, resize
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import bare_glass, for_stitching, into_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.formats import csv_writer, open_text
from dinocli.embedding.journal import image_journal, journalled_patches
from dinocli.embedding.kept import checksums
from dinocli.embedding.patches import Mosaic, Patches, patch_grid, patch_grids
from dinocli.embedding.rows import Row, Schema, from_folder
from dinocli.embedding.setup import mixed_patch_embedder
from dinocli.errors import UserError, abbreviate, counted, log
from dinocli.evaluation.mask_fitting import LEARNED, fit_and_test, network_input
from dinocli.files import mark_as_ours
from dinocli.heads.masks import (
    ExamplePatches,
    MaskHead,
    PixelClassifier,
    Votes,
    blocks_to_mix,
    joined,
    mask_blocks,
)
from dinocli.options import Advance, Options, ProgressBar
from dinocli.reports.geojson import Coordinates, feature_writer
from dinocli.reports.heat_maps import unused_name
from dinocli.reports.measurements import AREA_COLUMNS, OBJECT_COLUMNS, Scale, area_rows, objects_in, scale_of
from dinocli.reports.overlays import OVERLAY_SIDE, PALETTE, SHOWN, CloseUps, overlay, overlay_sheet, save_mask
from dinocli.reports.sheets import picture_names, save_picture
from dinocli.tasks.patch_tasks import Likeness, MarkedJob, check_folder_request, graph_writer, kept_fit
from dinocli.tasks.query_scale import ExampleScale, at_the_examples_scale
from dinocli.tasks.task import Check, GraphOutputs, Request, Task
from dinocli.weights import onnx
from dinocli.weights.loading import Named
from dinocli.weights.model import SavedHead, tensors_of

SHEET = "overlays.jpg"
AREAS = "areas.csv"
OBJECTS = "objects.csv"
_SPECK = 0.5  # of the examples' smallest object. A real one may well be a little smaller than that.


def embedder_to_learn_with(names: Sequence[Named], options: Options, sets: Sequence[ImageSet]) -> Embedder:
    return mixed_patch_embedder(options, names, sets, blocks_to_mix)


def quality_in_words(facts: dict[str, Any]) -> str:
    known = {name: each for name, each in facts["iou"].items() if each is not None}
    sentences = [f"Learned from {counted(facts['examples'], 'example')}."]
    if known:
        listed = ", ".join(f"{each:.0f}% for {_shown(name)}" for name, each in known.items())
        mean = np.mean([*known.values()])
        sentences.append(
            f"IoU on {facts.get('held_out_by', 'images')} held out: {listed} (mean {mean:.0f}%)."
        )
    if unknown := [_shown(name) for name in facts["iou"] if name not in known]:
        sentences.append(f"Too few examples show {abbreviate(unknown, 8)} to hold one out.")
    return " ".join(sentences)


def _shown(name: str) -> str:
    return f"class {name}" if name.isdecimal() else name


def names_of(settings: dict[str, Any]) -> dict[int, str]:
    return {int(number): name for number, name in settings["classes"].items()}


def _mask_text(classes: list[int]) -> str:
    """From the classes' probabilities to their numbers, at the image's own size."""
    count = len(classes)
    return f"""
        choose (float[batch, {count}, rows, columns] probabilities, int64[2] sides)
            => (uint8[batch, height, width] mask)
        <int32[{count}] numbers = {{{", ".join(map(str, classes))}}}>
        {{
            front = Shape<end=2>(probabilities)
            shape = Concat<axis=0>(front, sides)
            enlarged = Resize<mode="linear">(probabilities, , , shape)
            places = ArgMax<axis=1, keepdims=0>(enlarged)
            chosen = Gather(numbers, places)
            mask = Cast<to=2>(chosen)
        }}"""


class _Answer(NamedTuple):
    """For one file, as the journal holds it."""

    mask: str | None  # the file's name
    areas: list[Row]
    unfamiliar: bool | None
    has_overlay: bool = False


class MaskJob(MarkedJob["Segmenter"]):
    """Each file's objects and overlay wait in the work folder, so that they outlast a stop."""

    _has_said_own_size = False

    def check(self) -> None:
        request = self.request
        if request.settings["unmarked"] is not None and not request.examples:
            raise UserError("--unmarked is for --examples with masks or outlines.")
        if request.settings["regions"] and not request.is_stream:
            raise UserError("--regions is for the masks of a stream. Give -o FOLDER instead.")
        self._given_scale = check_folder_request(request, "masks")
        if request.examples and not is_mask_set(request.examples):
            raise UserError(f"{request.examples} has no masks or outlines to learn from.")

    def find_images(self) -> list[Labelled]:
        return self._find(find_mask_set)

    def new_embedder(self, sets: Sequence[Any]) -> Embedder:
        return embedder_to_learn_with(self.request.models, self.request.options, sets)

    def fit(self, embedder: Embedder | None) -> "Segmenter":
        assert embedder is not None and self._examples is not None
        (examples,) = MaskSet.checked([self._examples], embedder.decoding, self.request.settings["unmarked"])
        examples.check_as_examples()
        examples = examples.at_full_size(math.isqrt(embedder.resizer.height * embedder.resizer.width))
        out = self.outputs.get("out") or self.outputs.get("save")
        progress = self.request.options.progress
        marks = examples.pixels.tolist(), examples.names
        return kept_fit(
            Segmenter,
            embedder,
            examples.images,
            out,
            marks,
            lambda: Segmenter.fit(examples, embedder, progress),
        )

    def start(self) -> None:
        facts = self.task.facts
        log.info(quality_in_words(facts))
        if missed := facts["not_learned"]:
            log.warning(
                f"Not learned, with an IoU under {LEARNED}%: {abbreviate(map(_shown, missed), 8)}. Mark "
                "more examples, and for small things raise --size or give --tile."
            )
        self._pixels = np.zeros(len(self.task.names), np.int64)
        self._unfamiliar: list[str] = []
        if self.queries:
            self.queries = self.task.cut(self.queries)

    def schema(self, items: Labelled | None) -> Schema:
        return {"path": str, "mask": str, "areas": list, "unfamiliar": bool, "error": str}

    def _measure(
        self, images: ImageSet, tiles: Iterator[Patches], path: Path | None, shown: Path | None = None
    ) -> tuple[_Answer, Scale]:
        """Answer one file. Its mask goes to `path`, and its overlay to `shown`."""
        segmenter = self.task
        first = next(tiles)
        size = first.file_size
        counts = np.zeros(UNMARKED + 1, np.int64)
        scale = scale_of(images, first.file, segmenter.embedder.decoding)
        if self._given_scale and scale.area and not self._has_said_own_size:
            self._has_said_own_size = True
            log.info(f"{images.path(first.file)} states its pixels' size. Such files keep their own.")
        scale = scale.or_else(self._given_scale)
        mosaic = Mosaic(first, OVERLAY_SIDE) if shown else None
        close_ups = CloseUps(size if shown else (0, 0))
        small = np.zeros(mosaic.preview.shape[:2] if mosaic else (0, 0), np.uint8)
        ys, xs = (
            ((np.arange(count) + 0.5) * side / max(count, 1)).astype(int)
            for count, side in zip(small.shape, size[::-1], strict=True)
        )
        likenesses = []

        def previewed() -> Iterator[Patches]:
            for tile in chain([first], tiles):
                likenesses.append(Likeness.of(tile, segmenter.patches))
                if mosaic:
                    mosaic.show(tile)
                yield tile

        def counted_blocks() -> Iterator[tuple[Box, Mask]]:
            for (left, top, right, bottom), block in segmenter.blocks(size, previewed(), scale):
                counts[:] += np.bincount(block.ravel(), minlength=UNMARKED + 1)
                rows = (top <= ys) & (ys < bottom)
                columns = (left <= xs) & (xs < right)
                small[np.ix_(rows, columns)] = block[np.ix_(ys[rows] - top, xs[columns] - left)]
                close_ups.consider((left, top, right, bottom), block)
                yield (left, top, right, bottom), block

        if path:
            path = save_mask(path, size, counted_blocks(), scale.place)
        else:
            deque(counted_blocks(), maxlen=0)
        if mosaic and shown:
            name = images.path(first.file)
            near = close_ups.drawn(images, first.file, segmenter.embedder.decoding)
            pictures = [overlay(mosaic.preview, small, name), *near]
            pictures[0].save(shown, "TIFF", save_all=True, append_images=pictures[1:])
        areas = area_rows({name: int(counts[number]) for number, name in segmenter.names.items()}, scale)
        return _Answer(
            path.name if path else None,
            list(areas),
            Likeness.is_unfamiliar(likenesses, segmenter.patches),
            bool(shown),
        ), scale

    def _into_the_folder(self, tiles: Iterator[Patches]) -> _Answer:
        out = self.outputs["out"]
        outlines = self.outputs.get("outlines")
        first = next(tiles)
        file = first.file
        shown = out.work / f"{file}.tif" if file in self._to_show or not self._overlays else None
        answer, scale = self._measure(
            self._files, chain([first], tiles), out.staged / self._names[file], shown
        )
        mask = out.staged / str(answer.mask)
        seen = (first.box[2] - first.box[0]) * (first.box[3] - first.box[1])
        with ExitStack() as stack:
            rows = stack.enter_context(open_text(out.work / f"{file}.jsonl", "w"))
            coordinates = Coordinates(scale.place, scale.origin)
            add = outlines and stack.enter_context(
                feature_writer(outlines.staged / f"{mask.stem}.geojson", "annotation", coordinates.stated_crs)
            )
            for number, rings, row in objects_in(mask, self.task.names, scale):
                if row["pixels"] < _SPECK * self.task.smallest.get(number, 0) * seen:
                    continue
                rows.write(json.dumps(row) + "\n")
                if add:
                    properties = {key: row[key] for key in ("class", "pixels", "area", "unit")}
                    add(coordinates, rings, row["class"], PALETTE[number], properties)
        return answer

    def _is_there(self, file: int) -> bool:
        mask = self.outputs["out"].staged / self._names[file]
        outlines = self.outputs.get("outlines")
        has_outlines = not outlines or (outlines.staged / f"{mask.stem}.geojson").exists()
        return has_outlines and any(mask.with_suffix(end).exists() for end in (".png", ".tif"))

    def _row(self, path: str, answer: _Answer, folder: Path | None) -> Row:
        mask = str(folder / answer.mask) if folder and answer.mask else None
        return {
            "path": path,
            "mask": mask,
            "areas": answer.areas,
            "unfamiliar": answer.unfamiliar,
            "error": None,
        }

    def rows(self, advance: Advance) -> Iterator[Row]:
        segmenter = self.task
        embedder = segmenter.embedder
        out = self.outputs["out"]
        tiles = self.queries
        assert tiles is not None
        self._to_show = set(np.linspace(0, len(self._files) - 1, SHOWN).astype(int).tolist())
        self._overlays: list[Image.Image] = []
        kept = None if self.request.is_in_memory else out.work  # arrays may have changed
        journal = image_journal(
            kept,
            embedder,
            tiles,
            checksums(segmenter.head),
            segmenter.names,
            self._names,
            self.request.settings["pixel_size"],
        )
        bad_files = BadFiles(len(tiles), embedder.decoding)
        written = []
        with (
            csv_writer(out.staged / AREAS, AREA_COLUMNS) as areas,
            csv_writer(out.staged / OBJECTS, OBJECT_COLUMNS) as objects,
        ):
            tables = {AREA_COLUMNS: areas, OBJECT_COLUMNS: objects}

            def write(columns: tuple[str, ...], file: int, rows: Iterable[Row]) -> None:
                rows = (row | {"path": self._files.path(file)} for row in rows)
                for row in from_folder(out.path, rows) if kept else rows:
                    tables[columns](map(row.get, columns))

            for read, stored in journalled_patches(
                journal, embedder, tiles, bad_files, advance, self._into_the_folder, self._is_there
            ):
                answer = _Answer(*stored)
                file = tiles.file_of(read[0])
                write(AREA_COLUMNS, file, (row | {"unfamiliar": answer.unfamiliar} for row in answer.areas))
                with open_text(out.work / f"{file}.jsonl", "r") as lines:
                    write(OBJECT_COLUMNS, file, map(json.loads, lines))
                written.append(str(answer.mask))
                if answer.has_overlay:
                    with Image.open(out.work / f"{file}.tif") as picture:
                        self._overlays += ImageSequence.all_frames(picture)
                yield self._row(self._files.path(file), answer, out.path)
        self._skipped = len(bad_files.reasons) + len(tiles.uncut)
        legend = {number: numbered_name(number, name) for number, name in segmenter.names.items()}
        save_picture(overlay_sheet(self._overlays, legend), out.staged / SHEET)
        names = (" ".join(segmenter.names.get(at, "").split()) for at in range(max(segmenter.names) + 1))
        (out.staged / NAMES_FILE).write_text("\n".join(names) + "\n", encoding="utf-8")
        out.mark([*written, SHEET, AREAS, OBJECTS, NAMES_FILE])
        if "outlines" in self.outputs:
            self.outputs["outlines"].mark(f"{Path(name).stem}.geojson" for name in written)

    def streamed(self, images: ImageSet) -> Iterator[Row]:
        embedder = self.task.embedder
        images = with_pages_as_bands(images, embedder.decoding)
        folder = self.outputs["regions"].path if "regions" in self.outputs else None
        names = picture_names(images)
        grids = patch_grids(embedder, self.task.cut(images, silent=True), lambda _: None)
        for file, tiles in groupby(grids, lambda tile: tile.file):
            path = folder / unused_name(folder, names[file]) if folder else None
            answer, _ = self._measure(images, tiles, path)
            if folder and answer.mask:
                mark_as_ours(folder / answer.mask)
            yield self._row(images.path(file), answer, folder)

    def count(self, row: Row) -> None:
        if row["error"]:
            self._skipped += 1
            return
        self._images += 1
        if row["unfamiliar"]:
            self._unfamiliar.append(row["path"])
        else:
            self._pixels += [each["pixels"] for each in row["areas"]]

    def finish(self) -> dict[str, Any]:
        names = self.task.names
        out = self.outputs.get("out")
        shares = dict(zip(names, (100 * self._pixels / max(self._pixels.sum(), 1)).tolist(), strict=True))
        if self._unfamiliar:
            log.warning(
                f"{counted(len(self._unfamiliar), 'image is', 'images are')} unlike every example "
                f"({abbreviate(self._unfamiliar)}), and not counted. The IoU says nothing of such a mask."
            )
        if out:
            listed = (
                f"{numbered_name(number, name)} {shares[number]:.3g}%" for number, name in names.items()
            )
            log.info(
                f"Wrote {counted(self._images, 'mask')}, {AREAS}, {OBJECTS} and {SHEET} to {out.path}. "
                f"Pixels: {abbreviate(listed, 8)}."
            )
        return self.task.facts | {
            "images": self._images,
            "unfamiliar": len(self._unfamiliar),
            "skipped_files": self._skipped,
            "folder": str(out.path) if out else None,
            "pixels": {str(number): share for number, share in shares.items() if self.request.images},
            "classes": {str(number): name for number, name in names.items()},
        }


@dataclass
class Segmenter(Task):
    name = "masks"
    job = MaskJob
    settings = frozenset({"outlines", "regions", "unmarked", "pixel_size"})
    marking_tool = "stroke"

    embedder: Embedder
    head: MaskHead
    names: dict[int, str]  # by their numbers in a mask
    facts: dict[str, Any]  # how it was learned and tested, as `predict` reports it
    patches: ExamplePatches | None  # a predictor before version 3 has neither
    scale: ExampleScale | None
    smallest: dict[int, float] = field(default_factory=dict)  # each class's object, as a share of an image

    @classmethod
    def suits(cls, request: Request) -> bool:
        return is_mask_set(str(request.examples))

    @classmethod
    def fit(cls, examples: MaskSet, embedder: Embedder, progress: ProgressBar) -> Self:
        found = fit_and_test(examples, embedder, progress)
        scale = ExampleScale.of(examples.images, found.seen, embedder.decoding)
        return cls(
            embedder,
            found.head,
            examples.names,
            found.facts,
            found.patches,
            scale,
            examples.smallest_objects(found.seen),
        )

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = tensors_of(self.head)
        settings: dict[str, Any] = {"classes": self.names, "facts": self.facts, "smallest": self.smallest}
        if self.patches and self.scale:
            tensors |= tensors_of(self.patches)
            settings["scale"] = asdict(self.scale)
        return tensors, settings

    @classmethod
    def restore(cls, embedder: Embedder, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        names = names_of(settings)
        model = embedder.model
        with torch.device("meta"):
            head = MaskHead(len(tensors["mean"]), model.arch.channels, len(names), model.patch_size)
            if any(name.startswith("by_pixel.") for name in tensors):
                head.by_pixel = PixelClassifier(model.arch.channels, len(names))
        head.load_state_dict({name: tensors[name] for name in head.state_dict()}, assign=True)
        segmenter = cls(
            embedder, head.to(embedder.hardware.device).eval(), names, settings["facts"], None, None
        )
        grid = torch.zeros(2, 2, len(embedder.features.blocks) * model.width)
        segmenter.probabilities(torch.zeros(8, 8, model.arch.channels, dtype=torch.uint8), grid)
        quality_in_words(segmenter.facts)
        segmenter.smallest = {int(key): float(share) for key, share in settings.get("smallest", {}).items()}
        if "scale" in settings:
            segmenter.scale = ExampleScale(**settings["scale"])
            segmenter.patches = ExamplePatches(tensors["patches"], tensors["unfamiliar_from"])
            segmenter.patches.distance(grid)
        return segmenter

    @classmethod
    def describe(cls, head: SavedHead) -> dict[str, object]:
        height, width = head.features["size"]
        return {
            "Predictor": f"for dino predict, of masks, at the area of {height} × {width} px",
            "Classes": abbreviate(
                (f"{number}: {name}" for number, name in names_of(head.settings).items()), 30
            ),
            "Quality": quality_in_words(head.settings["facts"]),
        }

    def probabilities(self, pixels: Tensor, grid: Tensor) -> Tensor:
        return self.head.probabilities(
            network_input(self.embedder, pixels, grid), grid, self.embedder.hardware
        )

    def cut(self, images: ImageSet, silent: bool = False) -> ImageSet:
        """Into the tiles that were asked for or stored, or else as the examples' scale needs."""
        decoding = for_stitching(self.embedder.decoding)
        images = into_tiles(images, decoding, silent=silent)
        if self.scale and self.patches and not images.tiles and decoding.tiling.size is None:
            images = at_the_examples_scale(images, self.scale, self.embedder, self.head, self.patches)
        if not silent:
            note_lost_detail(images, decoding, self.embedder.resizer)
        return images

    def _void(self, tile: Patches, scale: Scale) -> Tensor | None:
        void = tile.nodata
        pixels = tile.pixels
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

    def predict_one(self, image: ImageSet) -> Row:
        tiles = self.cut(image, silent=True)
        if tiles.file_of(0) != tiles.file_of(len(tiles) - 1):
            raise UserError("That is several images. dinocli.predict writes a mask for each.")
        first = next(rest := patch_grids(self.embedder, tiles, lambda _: None))
        likenesses = []

        def measured() -> Iterator[Patches]:
            for tile in chain([first], rest):
                likenesses.append(Likeness.of(tile, self.patches))
                yield tile

        scale = scale_of(tiles, 0, self.embedder.decoding)
        mask = joined(first.file_size, self.blocks(first.file_size, measured(), scale))
        unfamiliar = Likeness.is_unfamiliar(likenesses, self.patches)
        return {"path": image.path(0), "mask": mask, "classes": self.names, "unfamiliar": unfamiliar}

    def write_onnx(self, path: Path, exported: Embedder, typical: Iterable[Tensor]) -> None:
        write = graph_writer(exported, self.head, self.head.chances)
        write(path, {"task": self.name, "classes": json.dumps(self.names)}, _mask_text(list(self.names)))

    def _whole_mask(self, pixels: Tensor) -> Mask:
        size = pixels.shape[1], pixels.shape[0]
        votes = Votes((0, 0, *size), self.probabilities(pixels, patch_grid(self.embedder, pixels)))
        return joined(size, mask_blocks(size, [votes], list(self.names)))

    def check_onnx(self, outputs: GraphOutputs, pixels: Tensor, usual: Self, as_read: Tensor) -> Check:
        exact = np.mean(self._whole_mask(pixels) == outputs["mask"])
        return Check(1 - float(exact), float(np.mean(usual._whole_mask(as_read) == outputs["mask"])))

    def agreement(self, found: Sequence[float]) -> dict[str, float]:
        return {"same_pixels": float(np.mean(found))}

    def onnx_snippet(self, path: str) -> str:
        return onnx.raw_input_snippet(self.embedder.model, path, "(mask,)")
