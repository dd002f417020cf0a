"""Objects: where each is, of which class, and with outlines as examples how large."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dinocli.data.annotations.object_set import Detail, ObjectSet, marks_objects
from dinocli.data.annotations.records import SIDES
from dinocli.data.decode.decoding import scene_of
from dinocli.data.image_set import Box, ImageSet, Indices, file_and_box
from dinocli.data.object_scale import ObjectScale, are_within
from dinocli.data.preprocessing import resize
from dinocli.data.stacks import with_pages_as_bands
from dinocli.data.tiles import into_tiles
from dinocli.embedding.embedder import Embedder
from dinocli.embedding.patches import Patches, grid_of_resized, in_whole_patches, patch_grids
from dinocli.embedding.rows import Row
from dinocli.errors import UserError, abbreviate, counted
from dinocli.evaluation.mask_fitting import network_input
from dinocli.evaluation.object_fitting import fit_objects
from dinocli.evaluation.object_scores import partners
from dinocli.heads.instances import Instances
from dinocli.heads.masks import ExamplePatches, autocast
from dinocli.heads.objects import (
    CELLS,
    CLASS,
    CONFIDENCE,
    ObjectHead,
    are_one_object,
    confident_detections,
    detections,
)
from dinocli.options import ProgressBar
from dinocli.reports.measurements import Scale, measures_of, scale_of
from dinocli.tasks.object_job import ObjectJob
from dinocli.tasks.patch_tasks import Likeness, graph_writer
from dinocli.tasks.task import Check, GraphOutputs, Request, Task
from dinocli.weights import onnx
from dinocli.weights.model import SavedHead, tensors_of

MOST_IN_A_GRAPH = 1000  # objects of one image
# Of the overlap, a tile leaves so much to its neighbour. Both find an object in the middle, and one is kept.
_SHARE_LEFT = 0.4
# Images like their examples had up to 65% of their objects in doubt, and a slide of another stain 87%.
_MOST_IN_DOUBT = 0.7
_FEWEST_TO_JUDGE = 20
_OF_MASKS = ("outlines", "regions", "unmarked")
_GRAPH_TEXT = """
    place (float[batch, most, 6] found, int64[2] sides)
        => (float[batch, most, 4] boxes, float[batch, most] confidences, int64[batch, most] classes)
    <int64[4] order = {1, 0, 1, 0}, int64[4] first = {0, 1, 2, 3}, int64 fifth = {4}, int64 sixth = {5}>
    {
        ordered = Gather(sides, order)
        factors = Cast<to=1>(ordered)
        shares = Gather<axis=2>(found, first)
        boxes = Mul(shares, factors)
        confidences = Gather<axis=2>(found, fifth)
        numbers = Gather<axis=2>(found, sixth)
        classes = Cast<to=7>(numbers)
    }"""


def _in_percent(scores: dict[str, float]) -> str:
    return (
        f"precision {scores['precision']:.0f}%, recall {scores['recall']:.0f}%, F1 {scores['f1']:.0f}%, "
        f"count error {scores['count_error']:.0f}%"
    )


def quality_in_words(facts: dict[str, Any]) -> str:
    objects = sum(each["objects"] for each in facts["classes"].values())
    return (
        f"Learned from {counted(objects, 'object')} in {counted(facts['examples'], 'image')}. On "
        f"{facts['held_out_by']} held out: {_in_percent(facts['held_out'])}. The threshold is "
        f"{facts['threshold']:g}."
    )


@dataclass
class ObjectDetector(Task):
    name = "objects"
    job = ObjectJob
    settings = frozenset({"page", "pixel_size", "threshold"})
    has_fixed_tiles = True
    marking_tool = "point"

    embedder: Embedder
    head: ObjectHead
    names: list[str]
    detail: Detail
    scale: ObjectScale
    threshold: float
    facts: dict[str, Any]  # how it was learned and tested, as `predict` reports it
    patches: ExamplePatches

    @classmethod
    def suits(cls, request: Request) -> bool:
        asks_for_masks = any(request.settings.get(name) is not None for name in _OF_MASKS)
        return not asks_for_masks and marks_objects(str(request.examples), request.options.decoding)

    @classmethod
    def fit(cls, examples: ObjectSet, embedder: Embedder, progress: ProgressBar) -> Self:
        images = examples.images
        microns = [scale_of(images, row, embedder.decoding).microns for row in range(len(images))]
        found = fit_objects(examples, microns, embedder, progress)
        facts = found.facts | {"threshold": found.threshold}
        return cls(
            embedder,
            found.head,
            examples.names,
            examples.detail,
            found.scale,
            found.threshold,
            facts,
            found.patches,
        )

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return tensors_of(self.head) | tensors_of(self.patches), {
            "classes": self.names,
            "detail": self.detail.name.lower(),
            "scale": asdict(self.scale),
            "threshold": self.threshold,
            "networks": len(self.head.networks),
            "widths": self.head.widths,
            "facts": self.facts,
        }

    @classmethod
    def restore(cls, embedder: Embedder, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        names = list(map(str, settings["classes"]))
        channels = embedder.model.arch.channels
        with torch.device("meta"):
            head = ObjectHead(
                len(tensors["mean"]), channels, len(names), settings["networks"], settings["widths"]
            )
        head.load_state_dict({name: tensors[name] for name in head.state_dict()}, assign=True)
        detector = cls(
            embedder,
            head.to(embedder.hardware.device).eval(),
            names,
            Detail[settings["detail"].upper()],
            ObjectScale(**settings["scale"]),
            float(settings["threshold"]),
            settings["facts"],
            ExamplePatches(tensors["patches"], tensors["unfamiliar_from"]),
        )
        grid = torch.zeros(2, 2, len(embedder.features.blocks) * embedder.model.width)
        detector._planes(torch.zeros(8, 8, channels, dtype=torch.uint8), grid)
        detector.patches.distance(grid)
        detector.scale.tiles_of((0, 0, 8, 8), detector.scale.zoom)
        detector.in_words()
        return detector

    def in_words(self) -> str:
        """How good it is, and with several classes how good for each."""
        classes = self.facts["classes"] if len(self.names) > 1 else {}
        widest = max(map(len, self.names))
        lines = (
            f"  {name:{widest}}  {_in_percent(own)}, of {own['objects']:,}" for name, own in classes.items()
        )
        return "\n".join([quality_in_words(self.facts), *lines])

    @classmethod
    def describe(cls, head: SavedHead) -> dict[str, object]:
        settings = head.settings
        return {
            "Predictor": f"for dino predict, of objects, with the {settings['detail']} of each",
            "Classes": abbreviate(settings["classes"], 30),
            "Scale": f"{settings['scale']['zoom']:.3g} times the examples' size",
            "Threshold": settings["threshold"],
            "Quality": quality_in_words(settings["facts"]),
        }

    def cut(self, images: ImageSet, silent: bool = False) -> ImageSet:
        """Into tiles at the examples' scale: by microns where both state them, and otherwise by pixels."""
        decoding = self.embedder.decoding
        images = with_pages_as_bands(images, decoding, silent)

        def layout(file: int, extent: Box) -> tuple[float, Indices]:
            zoom = self.scale.zoom_for(self.scale.microns and scale_of(images, file, decoding).microns)
            return zoom, self.scale.tiles_of(extent, zoom)

        return into_tiles(images, decoding, silent=silent, layout=layout)

    @torch.no_grad()
    def _planes(self, pixels: Tensor, grid: Tensor) -> Tensor:
        with autocast(self.embedder.hardware):
            inputs = network_input(self.embedder, pixels, grid), grid.to(self.head.mean)
            planes: Tensor = self.head(*(each[None] for each in inputs))[0].cpu()
        return planes

    def objects_in(
        self, images: ImageSet, tiles: Iterable[Patches], scale: Scale, likenesses: list[Likeness]
    ) -> Iterator[Row]:
        """The objects of one file, from its tiles. Only those of the last two rows of tiles are held."""
        assert images.tiles is not None
        cut = images.tiles.cut
        usual_size = self.head.usual_size.cpu()
        earlier: list[tuple[Box, Tensor]] = []
        count = 0
        for tile in tiles:
            likenesses.append(Likeness.of(tile, self.patches))
            planes = self._planes(tile.pixels, tile.grid)
            in_cells = confident_detections(planes, usual_size, self.threshold)
            left, top, right, bottom = tile.box
            cell = torch.tensor([right - left, bottom - top]) / torch.tensor(planes.shape[:0:-1])
            found = in_cells.double()
            found[:, :4] = found[:, :4] * cell.repeat(2) + torch.tensor([left, top, 0, 0])
            extent = file_and_box(cut.whole.path(tile.file))[1] or (0, 0, *tile.file_size)
            core = self.scale.core_of(tile.box, extent, cut.scales[tile.file], _SHARE_LEFT)
            is_new = torch.from_numpy(are_within(found[:, :2].numpy(), core))
            earlier = [(box, theirs) for box, theirs in earlier if box[3] > top]
            for box, theirs in earlier:
                if box[0] < right and box[2] > left:
                    is_new &= ~are_one_object(found, theirs).any(1)
            earlier.append((tile.box, found[is_new]))
            has_outlines = self.detail == Detail.OUTLINE and is_new.any()
            instances = Instances(planes, in_cells, usual_size, tile.box) if has_outlines else None
            for at in is_new.nonzero()[:, 0].tolist():
                count += 1
                row = {"object": count} | self._described(found[at].tolist(), extent)
                if instances:
                    box, bitmap = instances.of(at)
                    values = scene_of(cut, tile.file, self.embedder.decoding).read(box, 1).values
                    row |= measures_of(bitmap, box, values, scale)
                yield row | scale.on_map(row["x"], row["y"])

    def _described(self, detection: Sequence[float], extent: Box) -> Row:
        x, y, width, height, confidence, number, class_confidence = detection
        points = [(x, y), (x - width / 2, y - height / 2), (x + width / 2, y + height / 2)]
        x, y, *sides = np.clip(points, extent[:2], extent[2:]).round(2).ravel().tolist()
        return {
            "class": self.names[int(number)],
            "confidence": round(confidence, 4),
            "class_confidence": round(class_confidence, 4),
            "x": x,
            "y": y,
            **(dict(zip(SIDES, sides, strict=True)) if self.detail > Detail.POINT else {}),
        }

    def answer(self, images: ImageSet, tiles: Iterator[Patches], given: Scale | None = None) -> Row:
        """One file's row, with all its objects."""
        assert images.tiles is not None
        whole = images.tiles.cut.whole
        first = next(tiles)
        scale = scale_of(whole, first.file, self.embedder.decoding).or_else(given)
        likenesses: list[Likeness] = []
        objects = list(self.objects_in(images, chain([first], tiles), scale, likenesses))
        return {
            "path": whole.path(first.file),
            "count": len(objects),
            "counts": {name: sum(each["class"] == name for each in objects) for name in self.names},
            "unfamiliar": self.is_unfamiliar(likenesses, objects),
            "objects": objects,
            "error": None,
        }

    def is_in_doubt(self, confidence: float) -> bool:
        """Whether it is barely above the threshold that was learned, or below it."""
        threshold = self.facts["threshold"]
        return bool(confidence < threshold + min(0.3 * threshold, 0.25 * (1 - threshold)))

    def is_unfamiliar(self, likenesses: Sequence[Likeness], objects: Iterable[Row]) -> bool:
        """By the features, or because nearly all objects barely pass. Varied examples leave only that."""
        confidences = (each["confidence"] for each in objects)
        doubts = Counter(self.is_in_doubt(each) for each in confidences if each > self.facts["threshold"])
        is_guesswork = doubts.total() >= _FEWEST_TO_JUDGE and doubts[True] > _MOST_IN_DOUBT * doubts.total()
        return is_guesswork or bool(Likeness.is_unfamiliar(likenesses, self.patches))

    def predict_one(self, image: ImageSet) -> Row:
        tiles = self.cut(image, silent=True)
        if tiles.file_of(0) != tiles.file_of(len(tiles) - 1):
            raise UserError("That is several images. dinocli.predict answers for each.")
        return self.answer(tiles, patch_grids(self.embedder, tiles, lambda _: None))

    def _in_shares(self, pixels: Tensor, grid: Tensor) -> Tensor:
        """[images, most, 6]: the box in shares of the sides, the confidence and the class, or zeros."""
        planes = self.head(pixels, grid)
        found = detections(planes, self.head.usual_size, MOST_IN_A_GRAPH)
        xs, ys = (
            torch.stack([found[..., axis] + sign * found[..., axis + 2] / 2 for sign in (-1, 1)], 2) / side
            for axis, side in enumerate((planes.shape[3], planes.shape[2]))
        )
        boxes = torch.stack([xs, ys], 3).flatten(2).clamp(0, 1)
        rows = torch.cat([boxes, found[..., CONFIDENCE : CLASS + 1]], 2)
        rows = rows * (found[..., CONFIDENCE, None] > self.threshold)
        order = rows[..., CONFIDENCE].topk(MOST_IN_A_GRAPH).indices  # so that the objects come first
        return rows.gather(1, order[..., None].expand(-1, -1, 6))

    @property
    def largest_side(self) -> float:
        return self.scale.tile / self.scale.zoom

    def write_onnx(self, path: Path, exported: Embedder, typical: Iterable[Tensor]) -> None:
        write = graph_writer(exported, self.head, self._in_shares, onnx.Zoom(self.scale.zoom))
        notes = {"task": self.name, "classes": json.dumps(self.names), "tile": f"{self.largest_side:.0f}"}
        write(path, notes, _GRAPH_TEXT.replace("most", str(MOST_IN_A_GRAPH)))

    def _share_found(self, outputs: GraphOutputs, pixels: Tensor) -> float:
        """The F1 of the graph's objects, with this predictor's as the truth."""
        height, width = pixels.shape[:2]
        patch = self.embedder.model.patch_size
        resized = resize(pixels, *in_whole_patches((0, 0, width, height), self.scale.zoom, patch))
        grid = grid_of_resized(self.embedder, resized)
        usual_size = self.head.usual_size.cpu()
        ours = confident_detections(self._planes(resized, grid), usual_size, self.threshold).numpy()
        is_object = outputs["confidences"] > 0
        boxes = outputs["boxes"][is_object].reshape(-1, 2, 2) * CELLS * grid.shape[1::-1] / (width, height)
        theirs = np.zeros((len(boxes), CLASS + 1))
        theirs[:, :2] = boxes.mean(1)
        theirs[:, CLASS] = outputs["classes"][is_object]
        pairs = partners(theirs, ours[:, [0, 1, 2, 3, CLASS]], float(usual_size))
        return 2 * int((pairs >= 0).sum()) / total if (total := len(ours) + len(theirs)) else 1

    def check_onnx(self, outputs: GraphOutputs, pixels: Tensor, usual: Self, as_read: Tensor) -> Check:
        return Check(1 - self._share_found(outputs, pixels), usual._share_found(outputs, as_read))

    def agreement(self, found: Sequence[float]) -> dict[str, float]:
        return {"same_objects": float(np.mean(found))}

    def onnx_snippet(self, path: str) -> str:
        snippet = onnx.raw_input_snippet(self.embedder.model, path, "boxes, confidences, classes")
        return f"{snippet}boxes = boxes[confidences > 0]  # left, top, right, bottom\n"
