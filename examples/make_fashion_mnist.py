"""Rebuild fashion-mnist.zip from the data set's four IDX files.

Usage: python examples/make_fashion_mnist.py IDX_FOLDER OUT.zip [TRAIN_PER_CLASS TEST_PER_CLASS]
Debian's dataset-fashion-mnist puts the files in /usr/share/datasets/fashion-mnist.
"""

import gzip
import io
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
)


def main(source: str, target: str, train: str = "500", test: str = "100") -> None:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(Path(source, name).read_bytes()), np.uint8, offset=header)

    with zipfile.ZipFile(target, "w") as archive:
        for split, prefix, count in (("train", "train", int(train)), ("test", "t10k", int(test))):
            images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
            labels = read(f"{prefix}-labels-idx1-ubyte.gz", 8)
            for label, name in enumerate(CLASSES):
                for index in np.flatnonzero(labels == label)[:count]:
                    png = io.BytesIO()
                    Image.fromarray(images[index]).save(png, "PNG", optimize=True)
                    archive.writestr(zipfile.ZipInfo(f"{split}/{name}/{index:05}.png"), png.getvalue())


if __name__ == "__main__":
    main(*sys.argv[1:])
