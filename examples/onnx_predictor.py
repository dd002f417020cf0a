"""Answer with a predictor from `dino export --format onnx`. It needs only onnxruntime and Pillow.

Usage: python onnx_predictor.py PREDICTOR.onnx IMAGE...
With - in place of the images, it reads one path on each line of its input, and answers each at once.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
notes = session.get_modelmeta().custom_metadata_map


def spans(is_marked):
    """The start and the end of each run of marked places."""
    return np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).reshape(-1, 2).tolist()


def boxes(mask, left=0, top=0):
    """[left, top, right, bottom] of each region. Regions share a box unless an empty line parts them."""
    rows = spans(mask.any(1))
    columns = spans(mask.any(0))
    if len(rows) == len(columns) == 1:
        return [[left + columns[0][0], top + rows[0][0], left + columns[0][1], top + rows[0][1]]]
    if len(rows) > 1:
        return [box for start, end in rows for box in boxes(mask[start:end], left, top + start)]
    return [box for start, end in columns for box in boxes(mask[:, start:end], left + start, top)]


def read(path):
    with Image.open(path) as picture:
        if picture.mode.startswith(("I", "F")):  # converting it to RGB would make most of it white
            raise ValueError(f"It has more than 8 bits. {notes['preprocessing']}")
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))


def answer(image):
    inputs = {"image": image[None]}
    if notes["task"] == "classes":
        (probabilities,), (unfamiliar,) = session.run(None, inputs)
        label = json.loads(notes["classes"])[probabilities.argmax()]
        confidence = round(float(probabilities.max()), 4)
        return {"label": label, "confidence": confidence, "unfamiliar": bool(unfamiliar)}
    if notes["task"] == "numbers":
        *figures, (unfamiliar,) = session.run(None, inputs)
        value, low, high = (None if np.isnan(each) else float(each) for (each,) in figures)
        return {"value": value, "low": low, "high": high, "unfamiliar": bool(unfamiliar)}
    if notes["task"] == "tags":
        (present,), (unfamiliar,) = session.run(["present", "unfamiliar"], inputs)
        label = "|".join(np.compress(present, json.loads(notes["tags"]))) or "none"
        return {"label": label, "unfamiliar": bool(unfamiliar)}
    if notes["task"] == "objects":
        (sides,), (confidences,), (classes,) = session.run(["boxes", "confidences", "classes"], inputs)
        found = {
            name: sides[(confidences > 0) & (classes == number)].astype(float).round(1).tolist()
            for number, name in enumerate(json.loads(notes["classes"]))
        }
        return {"counts": {name: len(each) for name, each in found.items()}, "boxes": found}
    if notes["task"] == "masks":
        ((mask,),) = session.run(["mask"], inputs)  # Image.fromarray(mask).save(…) would keep it
        masks = {name: mask == int(number) for number, name in json.loads(notes["classes"]).items()}
        return {
            "pixels": {name: int(each.sum()) for name, each in masks.items()},
            "boxes": {name: boxes(each) for name, each in masks.items()},
        }
    (score,), (anomalous,), (heat,) = session.run(["score", "anomalous", "map"], inputs)
    # A glaring defect raises the map all around it, so the edge is at half of the peak or above.
    edge = np.clip(float(notes["threshold"]), heat.max() / 2, 0.9 * heat.max())
    found = boxes(heat > edge) if anomalous else []
    return {"score": round(float(score), 4), "anomalous": bool(anomalous), "boxes": found}


lines = (line.rstrip("\r\n") for line in sys.stdin if line.strip())
for path in lines if sys.argv[2:] == ["-"] else sys.argv[2:]:
    try:
        image = read(path)
    except Exception as error:  # a damaged file fails anywhere in a decoder, and must not end the stream
        row = {"error": str(error)}
    else:
        row = answer(image)
    print(json.dumps({"path": path} | row), flush=True)
