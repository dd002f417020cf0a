"""Accuracy from 20 examples a class: after `refine`, after `refine --examples`, and by plain fine-tuning.

SETs and --out are those of `benchmarks.refining`, whose runs are reused. The examples are drawn from
labelled.csv, and its images of other groups are the test.

Usage, from the project's root: python -m benchmarks.few_labels SET... --out FOLDER [--minutes 10]
"""

import csv
import json
import math
import random
import time
from statistics import fmean

import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms import v2

import dinocli
from benchmarks.refining import measure, parser_for_sets, train
from dinocli.hardware import choose_hardware
from dinocli.launching import keep_freed_memory

EXAMPLES = 20


def drawn(images):
    with open(images / "labelled.csv", encoding="utf-8") as file:
        rows = [
            (str((images / row["path"]).resolve()), row["label"], row.get("group") or row["path"])
            for row in csv.DictReader(file)
        ]
    random.Random(0).shuffle(rows)
    examples = []
    for label in sorted({row[1] for row in rows}):
        own = [row for row in rows if row[1] == label]
        examples += own[: min(EXAMPLES, len(own) // 2)]
    groups = {row[2] for row in examples}
    return examples, [row for row in rows if row[2] not in groups]


def predicted(model, examples, test):
    summary = dinocli.predict([path for path, *_ in test], examples, model)
    labels = {row["path"]: row["label"] for row in summary["predictions"]}
    return 100 * fmean(labels[path] == label for path, label, _ in test), summary["expected_accuracy"]


def fine_tuned(examples, test, minutes):
    """The usual way: every weight and a linear head, at the model's size, with crops and flips."""
    model, classes, hardware = (
        dinocli.load_model(),
        sorted({row[1] for row in examples}),
        choose_hardware("cpu"),
    )
    head, side = torch.nn.Linear(model.width, len(classes)), (model.size, model.size)
    last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(model.mean, model.std)]
    varied = v2.Compose(
        [v2.Resize(side), v2.RandomResizedCrop(side, (0.6, 1)), v2.RandomHorizontalFlip(), *last]
    )

    def logits(rows, transform):
        pixels = torch.stack([transform(Image.open(path).convert("RGB")) for path, *_ in rows])
        with hardware.autocast():
            return head(model.backbone.cls_tokens(pixels)).float()

    rates = {model.requires_grad_(): 1e-5, head: 1e-3}
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in rates], weight_decay=0.05)
    began, rng = time.monotonic(), random.Random(0)
    while (done := (time.monotonic() - began) / 60 / minutes) < 1:
        for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
            group["lr"] = rate * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        rows = rng.sample(examples, 16)
        truth = torch.tensor([classes.index(row[1]) for row in rows])
        optimizer.zero_grad()
        F.cross_entropy(logits(rows, varied), truth, label_smoothing=0.1).backward()
        optimizer.step()
    with torch.no_grad():
        whole = v2.Compose([v2.Resize(side), *last])
        return 100 * fmean(classes[logits([row], whole).argmax()] == row[1] for row in test)


def accuracy(name, images, arguments):
    """Also what `predict` promised, or None."""
    folder, minutes = arguments.out, arguments.minutes
    kept, table = folder / f"{images.name}-{name}-accuracy.json", folder / f"{images.name}-examples.csv"
    if not kept.exists():
        (examples, test), run = drawn(images), folder / f"{images.name}-{name}"
        with open(table, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label", "group"), *examples])
        if name == "refine":
            measure(name, images, arguments)
        elif name == "examples":
            train("refine", images / "images", run, arguments, "--examples", table)
        found = (
            (fine_tuned(examples, test, minutes), None)
            if name == "fine-tuned"
            else predicted(run, table, test)
        )
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def main():
    ways = ["refine", "examples", "fine-tuned"]
    parser = parser_for_sets(__doc__)
    parser.add_argument("--ways", nargs="+", default=ways, choices=ways)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    for images in arguments.sets:
        for name in arguments.ways:
            right, promised = accuracy(name, images, arguments)
            promise = "" if promised is None else f", where predict said {promised:.0f}"
            print(f"{images.name}, {name}: {right:.1f}{promise}", flush=True)


if __name__ == "__main__":
    main()
