"""Copies of one picture. Every score, fold and list of duplicates takes them from here.

Two images are copies if they are identical, or far nearer each other than either is to its other neighbours.
That is judged on thumbnails, which are the same for any model and survive resizing, compression and turns.
Where the pixels cannot be read, it is judged on the features.
"""

import hashlib
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import images_named
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import map_in_order
from dinocli.data.preprocessing import resize
from dinocli.embedding.embeddings import Embedded, Selection, nearest, unit_vectors
from dinocli.errors import counted, log
from dinocli.options import Advance, DecodeOptions

# Distances are one minus a cosine. Shares are of the distance to an image's furthest of so many neighbours.
_NEIGHBOURS = 8
_PIXEL_SHARE = 0.25
_PIXEL_LIMIT = 0.05
_COARSE_SHARE = 0.1  # on thumbnails of half the side, since copies of tiny images differ in the finest detail
_PIXEL_NOISE = 0.002  # shots from a fixed camera are all this near, and are no copies
# Copies may differ by so many grey levels, after their brightness is matched by up to this gain.
_GREY_LEVELS = 8
_MOST_GAIN = 1.25
_FEATURE_SHARE = 0.1
_SHARE_OF_SPREAD = 0.02
_ROUNDING = 1e-6
# In a larger set, the features pick the images whose pixels are read: so many of the nearest to another, and
# all that are within the share. About so many are held and compared at a time.
_MOST_READ = 5000
_SHARE_READ = 0.5
_ROWS_AT_ONCE = 64


_SIDE = 32
_ROWS_IN_A_TASK = 256


def _digest(pixels: Tensor) -> bytes:
    return hashlib.sha256(pixels.contiguous().numpy().data).digest()


class Thumbnail(NamedTuple):
    pixels: npt.NDArray[np.float16]  # [channels, side, side], from 0 to 255, whatever the image's shape
    digest: bytes  # of all its pixels
    is_tiny: bool


@dataclass(frozen=True)
class _ThumbnailReader:
    images: ImageSet
    decoding: DecodeOptions

    def __call__(self, rows: Indices) -> list[Thumbnail | None]:
        return [self._read(row) for row in rows.tolist()]

    def _read(self, row: int) -> Thumbnail | None:
        if (pixels := decode(self.images, row, self.decoding, 4 * _SIDE, DecodeIssues())) is None:
            return None
        planes = pixels.permute(2, 0, 1)[None]
        if max(pixels.shape[:2]) > 16 * _SIDE:  # still in 8 bits, since it may be huge
            planes = F.interpolate(planes, [8 * _SIDE] * 2, mode="bilinear", antialias=True)
        small = F.interpolate(planes.to(torch.float32), [_SIDE] * 2, mode="bicubic", antialias=True)
        digest = _digest(pixels)
        return Thumbnail(small[0].half().numpy(), digest, max(pixels.shape[:2]) < 2 * _SIDE)


def _read_thumbnails(images: ImageSet, rows: Indices, decoding: DecodeOptions) -> list[Thumbnail | None]:
    tasks = [rows[first : first + _ROWS_IN_A_TASK] for first in range(0, len(rows), _ROWS_IN_A_TASK)]
    workers = min(decoding.workers or 0, len(tasks) // 2)
    return [
        each
        for part in map_in_order(_ThumbnailReader(images, decoding), tasks, workers, workers + 2)
        for each in part
    ]


def thumbnails(embedded: Embedded, rows: Indices) -> list[Thumbnail | None]:
    """Read thumbnails, with None for a missing image. A file's paths are tried from the working folder."""
    if embedded.origin:
        return _read_thumbnails(embedded.origin[0], rows, embedded.origin[1])
    names = list(map(embedded.name, rows.tolist()))
    found = dict[str, Thumbnail | None]()
    for images, decoding in images_named(dict.fromkeys(names), embedded.decoding):
        read = _read_thumbnails(images, np.arange(len(images)), decoding)
        found |= {images.name(row): each for row, each in enumerate(read)}
    return list(map(found.get, names))


@dataclass(frozen=True)
class Copies:
    identical: Indices  # for each row, the first that is exactly the same
    pairs: Indices  # [pairs, 2] of such first rows
    closeness: npt.NDArray[np.float32]  # of the first side's rows: 1 for a copy, and 0 if none stands out

    @property
    def codes(self) -> Indices:
        """Map each row to the first that a chain of copies leads to."""
        return connected(len(self.identical), self.pairs)[self.identical]


def connected(rows: int, pairs: Indices, roots: Indices | None = None) -> Indices:
    """Map each row to the first row of its connected component."""
    roots = np.arange(rows) if roots is None else roots
    (one, other) = pairs.T
    while (apart := roots[one] != roots[other]).any():
        one = roots[one[apart]]
        other = roots[other[apart]]
        np.minimum.at(roots, np.maximum(one, other), np.minimum(one, other))
        while (roots != (higher := roots[roots])).any():
            roots[:] = higher
    return roots


def say_of_copies(codes: Indices) -> None:
    if spare := len(codes[codes >= 0]) - len(np.unique(codes[codes >= 0])):
        log.info(
            f"{counted(spare, 'image is a copy of another', 'images are copies of others')}. Copies count as "
            "one group, so none is scored on its own picture."
        )


def _first_with(keys: Iterable[Hashable]) -> Indices:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, row) for row, key in enumerate(keys)], np.int64)


def _turns(pictures: Tensor) -> list[Tensor]:
    return [each.rot90(turn, (-2, -1)) for each in (pictures, pictures.flip(-1)) for turn in range(4)]


def _pixel_pairs(pictures: Tensor, share: float, device: torch.device) -> tuple[Indices, Tensor]:
    """Places in `pictures`, which are [images, channels, side, side] and all different; and least shares."""
    # Without their broad shading, which all the images of a kind share.
    grey = pictures.to(device).mean(1, keepdim=True, dtype=torch.float32)
    detail = (grey - F.avg_pool2d(F.pad(grey, [2] * 4, mode="replicate"), 5, 1))[:, 0]
    detail /= detail.norm(dim=(1, 2), keepdim=True).clamp(min=1)
    # Filled in place: small results that are kept between large steps would fragment the heap.
    distances = torch.empty(len(detail), min(_NEIGHBOURS, len(detail) - 1))
    places, turns = torch.empty(2, *distances.shape, dtype=torch.int64)
    for rows in torch.arange(len(detail)).split(_ROWS_AT_ONCE):
        cosines, best_turns = (torch.stack(_turns(detail[rows])).flatten(2) @ detail.flatten(1).T).max(0)
        cosines[range(len(rows)), rows] = -torch.inf
        best, where = cosines.topk(distances.shape[1])
        distances[rows] = 1 - best.cpu()
        places[rows] = where.cpu()
        turns[rows] = best_turns.gather(1, where).cpu()
    usual = distances[:, -1] if len(detail) > 2 else torch.ones(2)
    limits = (share * usual - _PIXEL_NOISE).clamp(max=_PIXEL_LIMIT)
    pairs = []
    for row, rank in (distances <= torch.minimum(limits[:, None], limits[places])).nonzero().tolist():
        one = _turns(pictures[row].float())[turns[row, rank]]
        other = pictures[places[row, rank]].float()
        gain = (other.mean() / one.mean()).clamp(1 / _MOST_GAIN, _MOST_GAIN)
        if (gain * one - other).square().mean().sqrt() <= _GREY_LEVELS:  # not one shape in two colours
            pairs.append((row, int(places[row, rank])))
    return np.array(pairs, np.int64).reshape(-1, 2), distances[:, 0] / usual.clamp(min=_ROUNDING)


def _feature_neighbours(
    sides: Sequence[Selection], device: torch.device, advance: Advance
) -> tuple[Tensor, Tensor]:
    """Distances and rows among all sides, for each of the first side's rows."""
    own = np.arange(len(sides[0]))
    found = [nearest(sides[0], sides[0], _NEIGHBOURS, device, [(own, own)], advance)]
    for side in sides[1:]:
        cosines, places = nearest(side, sides[0], _NEIGHBOURS, device, advance=advance)
        found.append((cosines, places + len(own)))
    cosines, places = (torch.cat(each, dim=1) for each in zip(*found, strict=True))
    best, kept = cosines.topk(min(_NEIGHBOURS, sum(map(len, sides)) - 1))
    return 1 - best, places.gather(1, kept)


def _pairs_within(distances: Tensor, places: Tensor, limits: Tensor) -> Indices:
    rows, ranks = (distances <= limits).nonzero().T
    return torch.stack([rows, places[rows, ranks]], dim=1).numpy()


def _read(sides: Sequence[Selection], rows: Indices) -> dict[int, Thumbnail]:
    found = dict[int, Thumbnail]()
    first = 0
    for side in sides:
        own = rows[(first <= rows) & (rows < first + len(side))]
        read = thumbnails(side.source, side.rows[own - first])
        found |= {row: each for row, each in zip(own.tolist(), read, strict=True) if each}
        first += len(side)
    return found


def _candidates(count: int, distances: Tensor, places: Tensor) -> list[Indices]:
    """Batches of rows whose pixels are compared. Two rows that are near each other share a batch."""
    if count <= _MOST_READ:
        return [np.arange(count)]
    shares = distances / distances[:, -1:].clamp(min=_ROUNDING)
    among_nearest = shares.flatten().kthvalue(min(_MOST_READ // 2, shares.numel())).values
    pairs = _pairs_within(shares, places, among_nearest.clamp(min=_SHARE_READ))
    pairs = pairs[np.argsort(connected(count, pairs)[pairs[:, 0]], kind="stable")]
    return list(map(np.unique, np.array_split(pairs, -(-len(np.unique(pairs)) // _MOST_READ))))


def _copies_by_pixels(read: dict[int, Thumbnail], least: Tensor, device: torch.device) -> Indices:
    """Pairs of rows. Each row's least share is put into `least`."""
    rows = np.array(list(read), np.int64)
    distinct = rows[np.unique(_first_with(each.digest for each in read.values()))]
    if len(distinct) < 2:
        return np.empty((0, 2), np.int64)
    pictures = torch.from_numpy(np.array([read[row].pixels for row in distinct]))
    fine, _ = _pixel_pairs(pictures, _PIXEL_SHARE, device)
    coarse, shares = _pixel_pairs(F.avg_pool2d(pictures.float(), 2), _COARSE_SHARE, device)
    least[distinct] = least[distinct].fmin(shares)
    is_tiny = np.array([read[row].is_tiny for row in distinct])
    return distinct.take(np.concatenate([fine, coarse[is_tiny[coarse].any(1)]]))


def find_copies(
    sides: Sequence[Selection],
    device: torch.device,
    advance: Advance = lambda _: None,
    reads_pixels: bool = True,
) -> Copies:
    """Find copies of the first side's rows, among those and a second side's. Rows count on through both.

    `advance` counts the first side's rows, once for each side.
    """
    count = sum(map(len, sides))
    if count < 2:
        return Copies(np.arange(count), np.empty((0, 2), np.int64), np.zeros(count, np.float32))
    distances, places = _feature_neighbours(sides, device, advance)
    usual = distances[:, -1:]
    least = torch.full((count,), torch.nan)
    digests = dict[int, bytes]()
    pairs = []
    for rows in _candidates(count, distances, places) if reads_pixels else ():
        read = _read(sides, rows)
        digests |= {row: each.digest for row, each in read.items()}
        pairs.append(_copies_by_pixels(read, least, device))

    vectors = (side.vectors(at).tobytes() for side in sides for at in range(len(side)))
    exact = np.array([hash(each) for each in vectors])
    identical = _first_with(digests.get(row, key) for row, key in enumerate(exact.tolist()))

    sample = unit_vectors(sides[-1], slice(None, None, len(sides[-1]) // _MOST_READ + 1), device)
    spread = float(sample.var(0, correction=0).sum())  # the mean distance of any two
    by_features = _pairs_within(
        distances, places, (_FEATURE_SHARE * usual).clamp(max=_SHARE_OF_SPREAD * spread).clamp(min=_ROUNDING)
    )
    twins = np.stack([np.arange(count), _first_with(exact.tolist())], axis=1)  # there may be very many
    by_features = np.concatenate([by_features, twins[twins[:, 0] != twins[:, 1]]])
    pairs.append(by_features[~np.isin(by_features, list(digests)).all(1)])
    least[torch.from_numpy(np.bincount(identical)[identical] > 1)] = 0
    least = least[: len(usual)]
    least = torch.where(least.isnan(), distances[:, 0] / usual[:, 0].clamp(min=_ROUNDING), least)
    return Copies(identical, identical[np.concatenate(pairs)], 1 - least.clamp(0, 1).numpy())


# In grey levels, averaged over a small square: the most by which compression and resizing change a picture.
_SQUARE = 4
_MOST_CHANGE = 16
_ROUNDING_CHANGE = 6
_STANDS_OUT = 8  # times the picture's usual change. A spot does, and compression's noise does not.
_MOST_COMPARED = 4


def _planes(pixels: Tensor, height: int, width: int) -> Tensor:
    return resize(pixels, height, width).permute(2, 0, 1).float()


def _is_same_picture(one: Tensor, other: Tensor) -> bool:
    """Whether they agree everywhere, once they are turned alike and brought to one size and brightness."""
    small, large = sorted((one, other), key=Tensor.numel)
    wanted, given = (_planes(each, _SIDE, _SIDE) for each in (small, large))
    turn = int(torch.stack([(each - wanted).var() for each in _turns(given)]).argmin())
    turned = (large.flip(1) if turn >= 4 else large).rot90(turn % 4)
    change = _planes(turned.contiguous(), *small.shape[:2])
    gain = (wanted.mean() / given.mean().clamp(min=1)).clamp(1 / _MOST_GAIN, _MOST_GAIN)
    change = change.mul_(gain).clamp_(max=255).sub_(small.permute(2, 0, 1))
    local = F.avg_pool2d(change, min(_SQUARE, *small.shape[:2]), stride=1).abs_()
    usual = float(local.square().mean().sqrt())
    return float(local.max()) <= min(_ROUNDING_CHANGE + _STANDS_OUT * usual, _MOST_CHANGE)


def true_copies(images: ImageSet, rows: Sequence[int], decoding: DecodeOptions) -> dict[int, int]:
    """Of a group of copies, those whose full pixels show nothing that an earlier one lacks, with that one."""
    originals: dict[int, int] = {}
    by_digest: dict[bytes, int] = {}
    distinct: dict[int, Tensor] = {}
    for row in rows:
        if (pixels := decode(images, row, decoding, math.inf, DecodeIssues())) is None:
            continue
        digest = _digest(pixels)
        if digest not in by_digest:
            alike = (each for each, theirs in distinct.items() if _is_same_picture(pixels, theirs))
            by_digest[digest] = next(alike, row)
        if by_digest[digest] != row:
            originals[row] = by_digest[digest]
        elif len(distinct) < _MOST_COMPARED:
            distinct[row] = pixels
    return originals
