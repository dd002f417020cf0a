"""Embeddings in memory, what they were made with, and exact search among them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.image_set import Column, ImageSet, ImageSetBuilder, Indices, Places, tile_name
from dinocli.data.ranges import TYPES_OWN, range_in_words
from dinocli.data.seen_examples import as_record, digests_of, seen_in_training_by, with_their_groups
from dinocli.data.stacks import with_frames
from dinocli.embedding.embedder import Embedder, Vectors
from dinocli.errors import UserError, as_tuples, log
from dinocli.model.vit.int8 import fused_linear
from dinocli.options import Advance, DecodeOptions, Tiling
from dinocli.weights.model import fingerprint

_LIKE_RESOLUTIONS = 1.1  # scanners differ by a few percent at one magnification
SAME_PICTURE_COSINE = 0.99
Texts = Sequence[str] | npt.NDArray[np.str_]


@dataclass(frozen=True)
class Embedded:
    vectors: Vectors
    paths: Texts
    labels: Column
    splits: Column
    groups: Column
    made_with: dict[str, Any] = field(default_factory=dict)  # empty where a file does not record it
    places: Places | None = None  # of tiles
    skipped_files: int = 0
    origin: tuple[ImageSet, DecodeOptions] | None = None  # the rows' images, unless this was read from a file

    def __len__(self) -> int:
        return len(self.vectors)

    @classmethod
    def of(
        cls,
        images: ImageSet,
        vectors: Vectors,
        decoding: DecodeOptions,
        made_with: dict[str, Any],
        skipped: int = 0,
    ) -> "Embedded":
        paths = list(images.paths())
        columns = (images.labels, images.splits, images.groups)
        skipped += len(images.uncut)
        return cls(vectors, paths, *columns, made_with, images.places, skipped, (images, decoding))

    @property
    def width(self) -> int:
        """How many numbers each vector starts with that are from the last block."""
        return int(self.made_with.get("width") or self.vectors.shape[1])

    @property
    def decoding(self) -> DecodeOptions:
        """How its images were read."""
        if self.origin:
            return self.origin[1]
        known = self.made_with
        return DecodeOptions(
            workers=0,
            range=as_tuples(known.get("range")),
            channels=len(known.get("mean", "rgb")),
            bands=as_tuples(known.get("bands")),
            tiling=Tiling(*known.get("tile", ())),
            deep_only=known.get("deep_only", False),
        )

    def name(self, row: int) -> str:
        """The path, with the box of a tile."""
        return tile_name(self.paths[row], self.places.box(row) if self.places else None)


@dataclass(frozen=True)
class Selection:
    """Some rows of a set, without a copy of their vectors."""

    source: Embedded
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> Column:
        return self.source.labels.take(self.rows)

    @property
    def groups(self) -> Column:
        return self.source.groups.take(self.rows)

    def paths(self) -> Iterator[str]:
        return (str(self.source.paths[row]) for row in self.rows)

    def names(self) -> list[str]:
        return list(map(self.source.name, self.rows.tolist()))

    def vectors(self, part: int | slice | Indices = slice(None)) -> Vectors:
        return self.source.vectors[self.rows[part]]


def provenance(embedder: Embedder) -> dict[str, Any]:
    """Everything that two sets of embeddings must share to be comparable, and the model's name."""
    model = embedder.model
    features = asdict(embedder.features)
    del features["crop_share"]  # it is in `resizing`
    if not features["blocks"]:
        del features["blocks"]
    if features["pool"] == "layers":
        features["width"] = model.width
    if (tiling := embedder.decoding.tiling).size:  # tiles may be compared with whole images all the same
        features["tile"] = [tiling.size, tiling.overlap, tiling.scale, *([tiling.mpp] if tiling.mpp else [])]
    return (
        features
        | as_record(seen_in_training_by(model.origin))
        | {
            "model": model.name,
            "step": model.step,
            "weights": fingerprint(model),
            "size": [embedder.resizer.height, embedder.resizer.width],
            "fit": embedder.resizer.fit,
            "resizing": [embedder.resizer.resample, embedder.resizer.share],
            "mean": list(model.mean),
            "std": list(model.std),
            "range": embedder.decoding.range,
            "deep_only": embedder.decoding.deep_only,
            "bands": embedder.decoding.bands,
            "layer": None if embedder.features.layer == model.arch.depth else embedder.features.layer,
        }
    )


def _ranges_agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether the first set, which has no range, would be the same with that of the second."""
    if first.get("range") or not second.get("deep_only"):
        return False
    is_8_bit = first.get("deep_only") is False  # files of earlier releases do not say
    return is_8_bit or as_tuples(second["range"]) in TYPES_OWN


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    if not first or not second:
        return []
    found = [
        f"{key} {first.get(key)} and {second.get(key)}"
        for key in ("pool", "size", "fit", "mean", "std", "range", "bands", "resizing", "layer")
        if as_tuples(first.get(key)) != as_tuples(second.get(key))
        and (key != "resizing" or (key in first and key in second))  # older files lack it
        and (key != "range" or not (_ranges_agree(first, second) or _ranges_agree(second, first)))
    ]
    microns = [mpp for each in (first, second) for mpp in each.get("tile", [])[3:]]
    if microns and max(microns) > _LIKE_RESOLUTIONS * min(microns):
        found.append(f"--tile-mpp {microns[0]:g} and {microns[1]:g}")
    if first.get("weights") != second.get("weights"):
        one, other = (each.get("model") for each in (first, second))
        which = f"{one} has changed in between, so embed again" if one == other else f"{one} and {other}"
        found.insert(0, f"different weights ({which})")
    return found


def gathered(
    embedder: Embedder, images: ImageSet, batches: Iterable[tuple[Indices, Vectors]], width: int | None = None
) -> Embedded:
    """The batches in one array. With `width`, only the start of each vector is kept."""
    vectors = np.empty((len(images), *((width,) if width else embedder.shape)), np.float32)
    kept = np.empty(len(images), np.int64)
    filled = 0
    for rows, batch in batches:
        vectors[filled : filled + len(rows)] = batch[:, :width]
        kept[filled : filled + len(rows)] = rows
        filled += len(rows)
    read = images.take(kept[:filled])
    return Embedded.of(read, vectors[:filled], embedder.decoding, provenance(embedder), len(images) - filled)


def embed_all(embedder: Embedder, images: ImageSet, advance: Advance | None = None) -> Embedded:
    return gathered(embedder, images, embedder.stream(images, advance))


def check_alike(first: dict[str, object], second: dict[str, object], *names: str) -> None:
    if not (first and second):
        log.warning(
            f"{names[bool(first)]}: no model is recorded, as in files from other programs or an older dino. "
            "The results mean nothing unless both sets share a model and its options."
        )
    if found := differences(first, second):
        raise UserError(
            f"{' and '.join(names)} are not embedded alike: {'; '.join(found)}. Use one model and one "
            "set of options for both."
        )
    if first and second and bool(first.get("range")) != bool(second.get("range")):
        ends = range_in_words(as_tuples(first.get("range") or second.get("range")))
        log.info(f"Only one of {' and '.join(names)} has a range, {ends}. It would not change the other.")


Labelled = ImageSet | Embedded


def decoding_of(items: Labelled, embedder: Embedder | None) -> DecodeOptions:
    if isinstance(items, Embedded):
        return items.decoding
    assert embedder is not None
    return embedder.decoding


def was_seen_in_training(items: Labelled, rows: Indices, seen_in_training: set[str]) -> npt.NDArray[np.bool_]:
    """Whether each row, or another of its group, is among the examples that a model was trained on.

    An embedding file's paths are tried from the working folder. An image that is not there may be one.
    """
    if not seen_in_training:
        return np.zeros(len(rows), bool)
    images = items if isinstance(items, ImageSet) else items.origin and items.origin[0]
    if images:
        found = [digest in seen_in_training for digest in digests_of(images)]
    else:
        assert isinstance(items, Embedded)
        listed = ImageSetBuilder()
        for path in dict.fromkeys(map(str, items.paths)):
            listed.add(path)
        images = with_frames(listed.build(), silent=True)
        digests = dict(zip(images.paths(), digests_of(images), strict=True))
        found = [
            digest is None or digest in seen_in_training for digest in map(digests.get, map(str, items.paths))
        ]
    return with_their_groups(found, items.groups)[rows]


QUERY_CHUNK = 2048
REFERENCE_CHUNK = 8192
_COSINES_AT_ONCE = 2**24
# A code for each query and each reference. A pair with the same code, from 0 up, is never matched.
Barrier = tuple[Indices, Indices]


def unit_vectors(selection: Selection, part: slice, device: torch.device) -> Tensor:
    return F.normalize(torch.from_numpy(selection.vectors(part)).to(device), dim=-1)


def _products(queries: Tensor, references: Tensor) -> Tensor:
    """On an AMD CPU, oneDNN is twice as fast as the library behind `@`."""
    if queries.is_cpu and torch.backends.mkldnn.is_available() and not torch.compiler.is_exporting():
        return fused_linear(queries.contiguous(), references.contiguous(), None)
    return queries @ references.T


def top_cosines(
    queries: Tensor, references: Tensor, k: int, barriers: Sequence[Sequence[Tensor]] = ()
) -> tuple[Tensor, Tensor]:
    """The one search, among unit vectors: cosines and places, each [queries, up to k], nearest first.

    Each barrier is a `Barrier` as tensors. A pair that it bars has -inf.
    """
    found = []
    step = max(1, _COSINES_AT_ONCE // len(references))
    for first in range(0, len(queries), step):
        cosines = _products(queries[first : first + step], references)
        for of_queries, of_references in barriers:
            own = of_queries[first : first + step, None]
            cosines.masked_fill_((own == of_references) & (own >= 0), -torch.inf)
        found.append(cosines.topk(min(k, len(references))) if k > 1 else cosines.max(1, keepdim=True))
    cosines, places = map(torch.cat, zip(*found, strict=True))
    return cosines, places


def nearest(
    references: Selection,
    queries: Selection,
    k: int,
    device: torch.device,
    barriers: Sequence[Barrier] = (),
    advance: Callable[[int], None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Cosines and places in `references`, each [queries, k], nearest first. A barred pair has -inf."""
    codes = [[torch.from_numpy(side).to(device) for side in barrier] for barrier in barriers]
    all_cosines = torch.empty(len(queries), min(k, len(references)))
    all_places = torch.empty_like(all_cosines, dtype=torch.int64)
    for first_query in range(0, len(queries), QUERY_CHUNK):
        asked = slice(first_query, first_query + QUERY_CHUNK)
        vectors = unit_vectors(queries, asked, device)
        cosines = vectors.new_empty(len(vectors), 0)
        places = cosines.long()
        for first in range(0, len(references), REFERENCE_CHUNK):
            offered = slice(first, first + REFERENCE_CHUNK)
            parts = [(of_queries[asked], of_references[offered]) for of_queries, of_references in codes]
            best, where = top_cosines(vectors, unit_vectors(references, offered, device), k, parts)
            cosines = torch.cat([cosines, best], dim=1)
            places = torch.cat([places, where + first], dim=1)
            cosines, kept = cosines.topk(min(k, cosines.shape[1]))
            places = places.gather(1, kept)
        all_cosines[asked] = cosines.cpu()
        all_places[asked] = places.cpu()
        if advance:
            advance(len(vectors))
    return all_cosines, all_places
