"""Reading frames of a video with PyAV. A frame's number counts every frame of the clip, from 0."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dinocli.data.decode.raster import Raster, Unreadable, check_size
from dinocli.errors import UserError, optional_module
from dinocli.options import DecodeOptions

# FFmpeg goes by a file's content, and a playlist under a video's name would make it open other addresses.
_CONTAINERS = {"format_whitelist": "mov,avi,matroska,mpegts,asf"}
_MOST_OPEN = 2
_USUAL_FPS = 1


def _open(path: str) -> tuple[Any, Any]:
    """The container, and its video stream."""
    container = optional_module("av", "Reading video").open(Path(path), container_options=_CONTAINERS)
    if (stream := container.streams.best("video")) is None:
        container.close()
        raise Unreadable("it has no video")
    return container, stream


def _shown_packets(container: Any, stream: Any) -> Iterator[Any]:
    """A trimmed clip keeps packets from before its start, which only serve to decode others."""
    return (packet for packet in container.demux(stream) if packet.size and not packet.is_discard)


class _Index(NamedTuple):
    times: npt.NDArray[np.int64]  # of the frames, rising, in ticks
    keyframes: npt.NDArray[np.int64]  # their numbers
    decoding_times: npt.NDArray[np.int64]  # of the frames, by which some containers seek
    tick: float  # seconds


def _key_of(path: str) -> tuple[str, int]:
    """The same for any spelling of the path, so that listing and decoding share one index."""
    return os.path.realpath(path), os.stat(path).st_mtime_ns


@lru_cache(maxsize=256)
def _index_of(path: str, changed: int) -> _Index:
    """Read from the packets, with nothing decoded. The file's time of change is only the cache's key."""
    container, stream = _open(path)
    with container:
        packets = [
            (each.pts, each.is_keyframe, each.pts if each.dts is None else each.dts)
            for each in _shown_packets(container, stream)
        ]
        if not packets:
            raise Unreadable("it has no frames")
        times, is_keyframe, decoding_times = np.array(sorted(packets), np.int64).T
        is_keyframe[0] = True  # a trimmed clip starts from one that is not shown
        return _Index(times, np.flatnonzero(is_keyframe), decoding_times, float(stream.time_base))


def sampled_frames(path: str, fps: float | None) -> list[int]:
    """The first frame of each 1/fps seconds. A bad file gives frame 0, which decoding will name."""
    try:
        index = _index_of(*_key_of(path))
    except UserError:  # PyAV is missing, which is no fault of the file
        raise
    except Exception:
        return [0]
    seconds = (index.times - index.times[0]) * index.tick
    # Some containers round each time to a millisecond.
    periods = np.floor((seconds + 0.001) * (fps or _USUAL_FPS))
    frames: list[int] = np.unique(periods, return_index=True)[1].tolist()
    return frames


class _Decoder:
    """A frame needs those before it, back to a keyframe. So it goes on from the last one where it can."""

    def __init__(self, path: str, index: _Index) -> None:
        self._container, self._stream = _open(path)
        self._stream.codec_context.thread_count = 1  # the workers are the threads
        self._index = index
        self._frames: Iterator[tuple[int, Any]] = iter(())  # with their numbers
        self._next = len(index.times)  # the number of the frame that comes next
        self._wanted = 0
        # AVI stores no times. FFmpeg makes them up, and for these codecs in the wrong order.
        codec = self._stream.codec_context.name
        self._counts = self._container.format.name == "avi" and codec in ("h264", "hevc")

    @property
    def size(self) -> tuple[int, int]:
        return self._stream.codec_context.width, self._stream.codec_context.height

    def frame(self, number: int) -> Any:
        times, keyframes, decoding_times, _ = self._index
        if number >= len(times):
            raise Unreadable(f"it holds {len(times):,} frames, which are counted from 0")
        self._wanted = number
        keyframe = keyframes[keyframes <= number][-1]
        found = self._go_on() if keyframe <= self._next <= number else None
        for start in (times[keyframe], decoding_times[keyframe]):
            if found is None:
                self._container.seek(int(start), stream=self._stream)
                self._frames = self._numbered()
                found = self._go_on()
        if found is None:
            raise Unreadable(f"its frame {number:,} is damaged or cut off")
        return found

    def _decoded(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            is_earlier = packet.pts is not None and packet.pts < self._index.times[self._wanted]
            self._stream.codec_context.skip_frame = "NONREF" if is_earlier and not self._counts else "DEFAULT"
            yield from packet.decode()

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        number = None
        for frame in self._decoded():
            if self._counts and number is not None:
                number += 1
            else:
                number = int(self._index.times.searchsorted(frame.pts, "right")) - 1
            yield number, frame

    def _go_on(self) -> Any:
        number, frame = next((each for each in self._frames if each[0] >= self._wanted), (None, None))
        if number != self._wanted:
            return None
        self._next = self._wanted + 1
        return frame


_decoders: dict[tuple[str, int], _Decoder] = {}
if hasattr(os, "register_at_fork"):  # a worker would share its parent's places in the files
    os.register_at_fork(after_in_child=_decoders.clear)


def read_frame(path: str, number: int, options: DecodeOptions) -> Raster:
    key = _key_of(path)
    # Taken out while it is in use, so that one that failed is not used again.
    decoder = _decoders.pop(key, None) or _Decoder(path, _index_of(*key))
    check_size(*decoder.size, options)
    frame = decoder.frame(number)
    _decoders[key] = decoder
    for old in list(_decoders)[:-_MOST_OPEN]:
        del _decoders[old]
    is_deep_grey = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
    values = (
        frame.to_ndarray(format="gray16le")[..., None] if is_deep_grey else frame.to_ndarray(format="rgb24")
    )
    # A phone stores its frames on their side, and says by how much to turn them.
    return Raster(np.ascontiguousarray(np.rot90(values, round(frame.rotation / 90))))
