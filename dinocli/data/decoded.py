"""Images that are read again and again: each is decoded once, shrunk, and kept near the device."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.image_set import ImageSet, Indices
from dinocli.data.loader import SharedPixels, Stream, fixed_sample, generator, map_in_order, worker_pool
from dinocli.data.preprocessing import resize
from dinocli.hardware import pinned, upload_ahead, usable_memory
from dinocli.launching import ranks_on_this_machine
from dinocli.options import DecodeOptions

# The most that a run's training images take: of a card's free memory, or else of the main memory.
SHARE_OF_A_CARD = 0.2
SHARE_OF_MAIN_MEMORY = 0.25
_SAMPLE = 64  # images, whose largest sides are those of every slot
_LONGEST_SLOT = 4  # times the side that is asked for, so that one long strip does not enlarge every slot
_WORTH_SHRINKING = 0.8  # any less would blur an image, and save little
_BATCHES_AHEAD = 2
_STAND_IN_TRIES = 1000


class Shrink(Protocol):
    @property
    def decoded_side(self) -> float:
        """The short side down to which a JPEG may be reduced while it is decoded."""

    def __call__(self, image: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ShrinkForCrops:
    """Keeps an image's shape, with the area of a square of `decoded_side`. It never enlarges."""

    decoded_side: float
    least_side: int  # which the short side keeps, however long the image

    def __call__(self, image: Tensor) -> Tensor:
        height, width, _ = image.shape
        scale = max(self.decoded_side / math.sqrt(height * width), self.least_side / min(height, width))
        if scale > _WORTH_SHRINKING:
            return image
        return resize(image, round(height * scale), round(width * scale))


class DecodedBatch(NamedTuple):
    ids: Indices  # the images really shown: another stands in for a bad file
    pixels: Tensor  # uint8 [slots, height, width, channels] on the device; an image is at its slot's top left
    slots: Indices  # where each image is in `pixels`
    sizes: Indices  # [images, 2]: the height and width that it fills
    shapes: Indices  # the same, unless it was squeezed to fit its slot: then its size before that
    issues: Sequence[DecodeIssues]  # that no earlier batch has reported


def _squeeze_into(slot: Tensor, image: Tensor) -> None:
    height = min(image.shape[0], slot.shape[0])
    width = min(image.shape[1], slot.shape[1])
    slot[:height, :width] = image if (height, width) == image.shape[:2] else resize(image, height, width)


@dataclass(frozen=True)
class _Decoder:
    images: ImageSet
    decoding: DecodeOptions
    shrink: Shrink

    def __call__(self, row: int) -> tuple[np.ndarray | None, DecodeIssues]:
        """The shrunk image, or None for a bad file."""
        issues = DecodeIssues()
        return self._read(row, issues), issues

    def _read(self, row: int, issues: DecodeIssues) -> np.ndarray | None:
        image = decode(self.images, row, self.decoding, self.shrink.decoded_side, issues)
        return None if image is None else self.shrink(image).numpy()

    def read_or_replace(self, row: int, issues: DecodeIssues) -> tuple[int, np.ndarray]:
        """A bad file's place always goes to the same other image, so that a run can be repeated."""
        for shown in self._candidates(row):
            if (
                self.images.name(shown) not in issues.unreadable
                and (image := self._read(shown, issues)) is not None
            ):
                return shown, image
        # So many bad files stop the run, and this is never seen.
        return shown, np.zeros((1, 1, self.decoding.used_bands), np.uint8)

    def _candidates(self, row: int) -> Iterator[int]:
        yield row
        yield from (
            generator(0, Stream.STAND_INS, row).integers(len(self.images), size=_STAND_IN_TRIES).tolist()
        )


class _Decoded(NamedTuple):
    place: int  # in its batch
    shown: int
    shape: tuple[int, ...]


_Part = tuple[list[_Decoded], DecodeIssues]


@dataclass(frozen=True)
class _Filler:
    """A worker's job: decode some rows of a batch into that batch's shared buffer."""

    decoder: _Decoder
    ring: SharedPixels

    def __call__(self, task: tuple[int, dict[int, int]]) -> _Part:
        number, rows_by_place = task
        slots = self.ring.slot(number)
        done = []
        issues = DecodeIssues()
        for place, row in rows_by_place.items():
            shown, image = self.decoder.read_or_replace(row, issues)
            _squeeze_into(slots[place], torch.from_numpy(image))
            done.append(_Decoded(place, shown, image.shape[:2]))
        return done, issues


def room_on(device: torch.device) -> int:
    """The bytes that decoded images may take there."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or what torch holds unused would not count as free
        return int(SHARE_OF_A_CARD * torch.cuda.mem_get_info(device)[0])
    if device.type == "cpu":
        return int(SHARE_OF_MAIN_MEMORY * usable_memory() / ranks_on_this_machine())
    return 0  # Apple's GPU shares the main memory


class DecodedImages:
    """A set's pixels in slots of one shape. An image is decoded when a batch first asks for it.

    They stay on the device if all fit, or else in main memory. If that is too small too, it keeps the first
    rows, and the others are decoded at every visit. The batches are the same in all three cases.
    """

    def __init__(
        self,
        images: ImageSet,
        decoding: DecodeOptions,
        shrink: Shrink,
        device: torch.device,
        share_of_room: float = 1,
    ) -> None:
        self.images = images
        self.shrink = shrink
        self._device = device
        self._decoder = _Decoder(images, decoding, shrink)
        self._workers = decoding.workers or 0
        self._shown = np.arange(len(images))
        self._shapes = np.zeros((len(images), 2), np.int64)
        self._is_kept = np.zeros(len(images), bool)
        self._issues: list[DecodeIssues] = []

        rows = fixed_sample(len(images), _SAMPLE)
        sample = list(map_in_order(self._decoder, rows.tolist(), self._workers, _SAMPLE))
        side = math.ceil(shrink.decoded_side)
        shapes = [image.shape[:2] for image, _ in sample if image is not None]
        self._sides = np.max(shapes or [(side, side)], axis=0).clip(max=_LONGEST_SLOT * side)
        slot = (*self._sides.tolist(), decoding.used_bands)

        fits = len(images) * math.prod(slot) <= share_of_room * room_on(device)
        self._is_on_device = fits
        on_host = int(share_of_room * room_on(torch.device("cpu")) / math.prod(slot))
        capacity = len(images) if fits else min(max(on_host, 1), len(images))
        self._pixels = torch.empty(capacity, *slot, dtype=torch.uint8, device=device if fits else "cpu")

        staged = torch.empty(len(sample), *slot, dtype=torch.uint8)
        for place, (image, issues) in enumerate(sample):
            if image is not None:  # a bad file is met again, and reported, when a batch asks for it
                _squeeze_into(staged[place], torch.from_numpy(image))
                self._keep(rows, staged, [_Decoded(place, rows[place], image.shape[:2])], issues)

    def replace(self, images: ImageSet) -> None:
        """Give the slots to as many other images. The memory stays in place, as a CUDA graph needs."""
        self.images = images
        self._decoder = _Decoder(images, self._decoder.decoding, self.shrink)
        self._is_kept[:] = False

    def batches(self, wanted: Iterable[Indices], batch_size: int) -> Generator[DecodedBatch, None, None]:
        """One for each array of rows. No array may be longer than `batch_size`."""
        wanted = iter(wanted)
        if not self._is_kept.all():
            yield from self._batches_while_decoding(wanted, batch_size)
        for rows in wanted:
            yield self._batch(rows)

    def _batches_while_decoding(self, wanted: Iterator[Indices], batch_size: int) -> Iterator[DecodedBatch]:
        """Ends, and lets its workers go, once every image is kept."""
        ahead = _BATCHES_AHEAD if self._workers else 0
        ring = SharedPixels(ahead + 1, (batch_size, *self._pixels.shape[1:]), self._workers > 0)
        is_coming = np.zeros(len(self.images), bool)
        pending: deque[tuple[int, Indices, list[Callable[[], _Part]]]] = deque()

        def oldest() -> DecodedBatch:
            number, rows, results = pending.popleft()
            for result in results:
                self._keep(rows, ring.slot(number), *result())
            return self._batch(rows, ring.slot(number))

        with worker_pool(_Filler(self._decoder, ring), self._workers) as submit:
            for number, rows in enumerate(wanted):
                missing = np.flatnonzero(~(self._is_kept[rows] | is_coming[rows]))
                is_coming[rows] = rows < len(self._pixels)
                parts = np.array_split(missing, max(self._workers, 1)) if len(missing) else []
                tasks = [dict(zip(part.tolist(), rows[part].tolist(), strict=True)) for part in parts]
                pending.append((number, rows, [submit((number, task)) for task in tasks if task]))
                if len(pending) > ahead:
                    yield oldest()
                if self._is_kept.all():
                    break
            while pending:
                yield oldest()

    def _keep(self, rows: Indices, staged: Tensor, decoded: Sequence[_Decoded], issues: DecodeIssues) -> None:
        if issues:
            self._issues.append(issues)
        for each in decoded:
            self._shown[rows[each.place]] = each.shown
            self._shapes[rows[each.place]] = each.shape
        if places := [each.place for each in decoded if rows[each.place] < len(self._pixels)]:
            home = self._pixels.device
            for place in places:  # a row is one plain copy, where an index would take it byte by byte
                self._pixels[int(rows[place])].copy_(pinned(staged[place], home), non_blocking=True)
            self._is_kept[rows[places]] = True

    def _batch(self, rows: Indices, staged: Tensor | None = None) -> DecodedBatch:
        """`staged` has the images that there is no room to keep, each at its place in the batch."""
        pixels = self._pixels
        slots = rows
        if not self._is_on_device:
            is_cuda = self._device.type == "cuda"
            pixels = torch.empty(len(rows), *pixels.shape[1:], dtype=torch.uint8, pin_memory=is_cuda)
            for place, row in enumerate(rows.tolist()):
                pixels[place] = (
                    self._pixels[row] if staged is None or row < len(self._pixels) else staged[place]
                )
            pixels = upload_ahead(pixels, self._device)
            slots = np.arange(len(rows))
        issues = self._issues
        self._issues = []
        shapes = self._shapes[rows]
        return DecodedBatch(self._shown[rows], pixels, slots, np.minimum(shapes, self._sides), shapes, issues)
