"""Which recipe a resumed run follows: the stored one, with the few changes that are allowed."""

import os
import shlex
from dataclasses import replace
from typing import Any

from dinocli import ranks
from dinocli.data.options import DecodeOptions
from dinocli.data.sources.image_set import ImageSet
from dinocli.errors import UserError, log
from dinocli.hardware import choose_hardware
from dinocli.plan.inputs import measure_inputs
from dinocli.plan.plan import Plan
from dinocli.plan.planner import Inputs, Planner
from dinocli.recipe.keys import FOLLOWING_KEYS, LENGTH_KEYS, MODEL_KEYS, changed, flatten, from_values, shown
from dinocli.recipe.schema import Recipe
from dinocli.run.folder import RunFolder
from dinocli.weights.native import architecture_from

_HARMLESS = (
    "description",
    "train.log_every",
    "train.eval_every",
    "train.checkpoint_every",
    "train.keep_every",
)
_ROUNDING = (
    "train.precision",
    "train.micro_batch_size",
    "train.threads",
    "train.compile",
    "train.cuda_graphs",
    "train.parallel",
    "train.activation_checkpointing",
)


def _differences(requested: Recipe, record: dict[str, Any]) -> dict[str, Any]:
    # Keys that are newer than the run had their defaults in it.
    defaults = flatten(Recipe())
    first, resolved = defaults | record["requested"], defaults | record["resolved"]
    wanted = flatten(requested)
    # A model's path is made absolute only while it exists, and a resume does not need it.
    for key in MODEL_KEYS:
        if wanted[key] and os.path.abspath(wanted[key]) == first[key]:
            del wanted[key]
    if wanted["eval.k"] is None and first["eval.k"] == 20:  # the default that earlier releases stored
        del wanted["eval.k"]
    if "data.fit" not in requested.given:  # the default was crop in earlier releases
        del wanted["data.fit"]
    # These held a default only for want of a value, so that default is a change when it is given now.
    first |= {
        key: resolved[key] for key in FOLLOWING_KEYS if key in requested.given and key not in record["given"]
    }
    return {key: value for key, value in wanted.items() if value not in (first[key], resolved[key])}


def check_same_run(requested: Recipe, record: dict[str, Any], folder: RunFolder) -> None:
    first = flatten(Recipe()) | record["requested"]
    first |= {
        key: record["resolved"].get(key, first[key]) for key in FOLLOWING_KEYS if key not in record["given"]
    }
    forbidden = {
        key: value
        for key, value in _differences(requested, record).items()
        if key not in _HARMLESS + _ROUNDING
    }
    if not forbidden:
        return
    lines = [f"  {key}: was {shown(first[key])}, is now {shown(value)}" for key, value in forbidden.items()]
    advice = "Undo that to resume, give --out another folder, or start again with --overwrite."
    if forbidden.keys() & set(LENGTH_KEYS):
        advice += " To train further, start a new run with this one as model.init."
    stored = shlex.join(["dino", "train", str(folder.recipe), "--out", str(folder.path)])
    lines += [advice, f"To resume it as it was: {stored}"]
    raise UserError("\n".join([f"{folder.path} holds a run with another recipe:", *lines]))


def resumed_plan(
    requested: Recipe,
    record: dict[str, Any],
    device: str,
    decoding: DecodeOptions,
    images: ImageSet,
    labelled: ImageSet | None,
) -> Plan:
    stored, wanted = from_values(record["resolved"]), flatten(requested)
    recipe = changed(stored, {key: wanted[key] for key in _HARMLESS + _ROUNDING if wanted[key] != "auto"})
    device_type = choose_hardware(device).device.type
    changes = []
    if device_type != record["device"]:
        changes.append(f"the device ({record['device']} to {device_type})")
        recipe = changed(recipe, {key: wanted[key] for key in _ROUNDING})
    if ranks.count() != record["ranks"]:
        changes.append(f"the ranks ({record['ranks']} to {ranks.count()})")
        recipe = changed(recipe, {"train.threads": wanted["train.threads"]})
    plan = Planner.settled(
        from_values(record["requested"], dict.fromkeys(record["given"], 0)),
        recipe,
        Inputs(choose_hardware(device, recipe.train.precision), decoding, images, labelled),
        measure_inputs(recipe, images, decoding)[1],  # nothing is left to measure
        architecture_from(record["architecture"]),
    ).plan()
    plan = replace(plan, origin=record.get("origin", {}))
    if stored.train.course:  # a run in minutes goes on by the clock
        plan = replace(plan, minutes=record["requested"]["train.minutes"])
    before, after = flatten(stored), flatten(plan.recipe)
    changes += [
        f"{key} ({shown(before[key])} to {shown(after[key])})"
        for key in _ROUNDING
        if before[key] != after[key]
    ]
    if changes:
        log.warning(f"Changed {', '.join(changes)}. The result will not equal an unbroken run's bit for bit.")
    return plan
