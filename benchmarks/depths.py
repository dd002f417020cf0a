"""k-NN top-1 of the same pictures saved at each depth, with no option given.

Usage, from the project's root: python -m benchmarks.depths LABELLED...
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import dinocli
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import find_images
from dinocli.data.loader import fixed_sample
from dinocli.data.ranges import with_range
from dinocli.launching import keep_freed_memory
from dinocli.options import DecodeOptions

IMAGES = 400
FORMS = {
    "8-bit": (np.uint8, 0, 255),
    "10-bit": (np.uint16, 0, 1023),
    "12-bit": (np.uint16, 0, 4095),
    "16-bit": (np.uint16, 0, 65535),
    "floats to 1": (np.float32, 0, 1),
    "floats to 255": (np.float32, 0, 255),
    "narrow": (np.uint16, 51000, 51500),
}


def score(images, model, known, kind, black, white):
    """Forms that decode to the same pixels are embedded only once."""
    with tempfile.TemporaryDirectory() as folder:
        for row in fixed_sample(len(images), IMAGES).tolist():
            values = black + np.asarray(Image.open(images.open(row)).convert("RGB")) / 255 * (white - black)
            (path := Path(folder, f"class {images.labels.codes[row]}", f"{row}.tif")).parent.mkdir(
                exist_ok=True
            )
            tifffile.imwrite(
                path, (values if kind == np.float32 else values.round()).astype(kind), photometric="rgb"
            )
        saved = find_images([folder])
        options, digest = with_range(DecodeOptions(), [saved]), hashlib.sha256()
        for row in range(len(saved)):
            digest.update(decode(saved, row, options, np.inf, DecodeIssues()).numpy().tobytes())
        if (key := digest.digest()) not in known:
            known[key] = dinocli.knn_eval(folder, models=model)["models"][0]["results"][0]["top1"]
        return known[key]


if __name__ == "__main__":
    keep_freed_memory()
    released = dinocli.load_model()
    for source in sys.argv[1:]:
        found, known = find_images([source]), {}
        print(
            source,
            *(f"{name} {score(found, released, known, *form):.1f}" for name, form in FORMS.items()),
            sep=", ",
            flush=True,
        )
