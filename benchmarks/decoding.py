"""The memory that decoding one large picture takes, in bytes for each pixel.

Each file is read by a new process, whose peak is set against its peak after a tiny file of the kind.

Usage, from the project's root: python -m benchmarks.decoding
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from benchmarks.tools import run_measured

SIDE = 4000
READ = """
import resource, sys
from dinocli.data.decode.decoding import DecodeIssues, DecodeOptions, decode
from dinocli.data.finding import find_images
images = find_images(sys.argv[1:])
for row in range(2):
    assert decode(images, row, DecodeOptions(full_decode=True), 1, DecodeIssues()) is not None
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
WRITERS = {
    "rgb.jpg": lambda path, deep: Image.fromarray(np.uint8(deep >> 8)).save(path),
    "rgba.png": lambda path, deep: Image.fromarray(np.uint8(deep[..., [0, 1, 2, 0]] >> 8)).save(path),
    "grey-16.tif": lambda path, deep: tifffile.imwrite(path, deep[..., 0]),
    "grey-float.tif": lambda path, deep: tifffile.imwrite(path, deep[..., 0] / np.float32(65535)),
    "rgb-16.tif": lambda path, deep: tifffile.imwrite(path, deep, compression="zlib"),
    "rgb-16.png": lambda path, deep: path.write_bytes(imagecodecs.png_encode(deep, level=1)),
}


def write(name, path, side):
    ramp = np.arange(side, dtype=np.uint16)
    WRITERS[name](path, (ramp[:, None] * ramp)[..., None] * np.uint16([1, 3, 5]))


if __name__ == "__main__":
    # Written apart, because a child's peak starts from its parent's.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:
        for name in WRITERS:
            paths = {side: Path(folder, f"{side}-{name}") for side in (16, SIDE)}
            for side, path in paths.items():
                apart.submit(write, name, path, side).result()
            small, large = map(int, run_measured([sys.executable, "-c", READ, *paths.values()])[0].split())
            print(f"{name}: {(large - small) / SIDE**2:.1f}", flush=True)
