"""Answer with a predictor from `dino export --format onnx`. It needs only onnxruntime and Pillow.

Usage: python onnx_predictor.py PREDICTOR.onnx IMAGE...
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
notes = session.get_modelmeta().custom_metadata_map
for path in sys.argv[2:]:
    with Image.open(path) as picture:  # of 8 bits; notes["preprocessing"] says what others need
        image = np.asarray(ImageOps.exif_transpose(picture).convert("RGB"))[None]
    if notes["task"] == "classes":
        (probabilities,), (unfamiliar,) = session.run(None, {"image": image})
        label, confidence = json.loads(notes["classes"])[probabilities.argmax()], float(probabilities.max())
        row = {"label": label, "confidence": round(confidence, 4), "unfamiliar": bool(unfamiliar)}
    elif notes["task"] == "numbers":
        (value,), (low,), (high,), (unfamiliar,) = session.run(None, {"image": image})
        row = {"value": float(value), "low": float(low), "high": float(high), "unfamiliar": bool(unfamiliar)}
    elif notes["task"] == "tags":
        (present,), (unfamiliar,) = session.run(["present", "unfamiliar"], {"image": image})
        label = "|".join(np.compress(present, json.loads(notes["tags"]))) or "none"
        row = {"label": label, "unfamiliar": bool(unfamiliar)}
    elif notes["task"] == "masks":
        ((mask,),) = session.run(["mask"], {"image": image})  # Image.fromarray(mask).save(…) would keep it
        names = json.loads(notes["classes"])
        row = {"pixels": {name: int(np.sum(mask == int(number))) for number, name in names.items()}}
    else:
        (score,), (anomalous,) = session.run(["score", "anomalous"], {"image": image})
        row = {"score": round(float(score), 4), "anomalous": bool(anomalous)}
    print(json.dumps({"path": path} | row))
