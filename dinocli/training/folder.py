"""A run's folder: its record, its checkpoints, and replacing an earlier run."""

import json
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import torch

from dinocli import distributed
from dinocli.data.finding import RUN_MARKER
from dinocli.errors import DinoError, UserError, log
from dinocli.files import LOCK, PARTIAL_PREFIX, atomic_write, check_version, parse_json, read_text, write_text
from dinocli.training.learner import Learner
from dinocli.training.listeners import Listener, Row
from dinocli.training.plan import Plan
from dinocli.training.recipe.keys import RETIRED_KEY, flatten, to_yaml
from dinocli.training.verdict import CHECKS_IN_A_ROW, Progress
from dinocli.weights.model import check_tensors
from dinocli.weights.native import BEST, LAST, Damaged, checkpoints_in, read_checkpoint, write_checkpoint

VERSION = 2


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.metrics = path / "metrics.jsonl"
        self.best = path / BEST
        self.last = path / LAST
        self.report = path / "report.html"
        self.gallery = path / "report-data.json"
        self.checkpoints = path / "checkpoints"
        self.record_file = path / RUN_MARKER

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step:08}.safetensors"

    def drop_checkpoints(self, kept: Container[int]) -> None:
        for step, path in checkpoints_in(self.checkpoints).items():
            if step not in kept:
                path.unlink()

    def check_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        if self.path.exists() and not self.record_file.exists():
            others = [entry for entry in self.path.iterdir() if not entry.name.startswith(".")]
            if others:
                raise UserError(
                    f"{self.path} is not a run's folder, and holds other files, such as {others[0].name}. "
                    "Nothing was changed. Give --out a new or empty folder."
                )

    def record(self) -> dict[str, Any] | None:
        """What was asked for, what it was resolved to and, once finished, the summary."""
        if not self.record_file.exists():
            return None
        try:
            record = dict(parse_json(read_text(self.record_file)))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self.record_file} is damaged. Restore it, or start again with --overwrite."
            ) from error
        check_version(self.record_file, record.get("format_version"), VERSION)
        given = record.get("given", record.get("requested", ()))  # version 1 does not list them
        record["given"] = [key for key in given if key != RETIRED_KEY]
        for recipe in ("requested", "resolved"):
            record.get(recipe, {}).setdefault("data.fit", "crop")  # version 1 had no other
            record.get(recipe, {}).pop(RETIRED_KEY, None)
        return record

    def write_record(self, plan: Plan, summary: dict[str, Any] | None = None) -> None:
        recipe = plan.recipe_as_run()
        record = {
            "format_version": VERSION,
            "folder": os.path.abspath(self.path),
            "requested": flatten(plan.requested),
            "given": sorted(plan.requested.given),
            "resolved": flatten(recipe),
            "architecture": plan.model.arch.as_dict(),
            "origin": plan.origin,
            "device": plan.hardware.device.type,
            "ranks": distributed.world_size(),
            "summary": summary,
        }
        write_text(self.record_file, json.dumps(record, indent=1) + "\n")
        write_text(self.recipe, to_yaml(recipe))

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / LOCK)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=2)  # a killed run's workers take a moment to let go
        except filelock.Timeout as error:
            raise UserError(
                f"Another run is using {self.path}. Stop it, or give --out another folder."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Give --out another folder."
            ) from error
        try:
            for folder in (self.path, self.checkpoints, self.snapshot(0).parent):
                for leftover in folder.glob(PARTIAL_PREFIX + "*"):
                    shutil.rmtree(leftover)
            yield
        finally:
            lock.release()

    def results(self) -> list[Path]:
        """What a run wrote, apart from its record and recipe, and nothing that the user put beside it."""
        ours = [
            *self.path.glob("snapshots/step-*.safetensors"),
            *self.checkpoints.glob("step-*.safetensors"),
            *self.checkpoints.glob("images-*.npz"),
        ]
        files = (self.last, self.best, *ours, self.metrics, self.report, self.gallery)
        return [path for path in files if path.exists()]


_OUTCOMES = "outcomes."


def save_checkpoint(folder: Path, learner: Learner, progress: Progress) -> None:
    """The file is the same for any number of ranks. They all help to gather it, and the first writes."""
    joined = ((name, distributed.gather_full(tensor)) for name, tensor in learner.state().items())
    tensors = {name: tensor.cpu().contiguous() for name, tensor in joined if distributed.is_main()}
    if not distributed.is_main():
        return
    if not all(tensor.isfinite().all() for name, tensor in tensors.items() if name.startswith("student.")):
        raise DinoError(
            "The weights are no longer finite, so nothing was saved. Start again with a lower optimizer.lr."
        )
    state = asdict(progress)
    tensors |= {_OUTCOMES + name: torch.tensor(values) for name, values in state.pop("outcomes").items()}
    state["scaler"] = learner.optimizer.loss_scale.state_dict()  # empty except in fp16
    write_checkpoint(folder, progress.step, state, tensors)


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    scale = state.pop("loss_scale")
    return state | {
        "scaler": {"scale": scale} if scale else {},
        "backbone_steps": state["step"] - state["skipped_steps"],
        "collapse_streak": CHECKS_IN_A_ROW if state["collapse"] else 0,
    }


def restore_newest(folder: Path, learner: Learner) -> Progress:
    """Load the newest sound checkpoint into the learner."""
    for path in checkpoints_in(folder).values():
        try:
            state, tensors = read_checkpoint(path)
        except Damaged as error:
            log.warning(f"{error} Trying the checkpoint before it.")
            continue
        names = [name for name in tensors if name.startswith(_OUTCOMES)]
        outcomes = {name.removeprefix(_OUTCOMES): tensors.pop(name).numpy().copy() for name in names}
        live = learner.state()
        check_tensors(tensors, {name: tuple(tensor.shape) for name, tensor in live.items()}, str(path))
        for name, tensor in live.items():
            distributed.own_part(tensor).detach().copy_(distributed.rows_held(tensor, tensors[name]))
        state = state if "scaler" in state else _from_version_1(state)
        learner.optimizer.loss_scale.load_state_dict(state.pop("scaler"))
        return Progress(**state, outcomes=outcomes)
    raise UserError(
        f"No checkpoint in {folder} can be used, so the run cannot go on. Start a new one from its weights "
        "with model.init, or start again with --overwrite."
    )


class EarlierRun(Listener):
    """The hidden folder's name tells the next command how far a killed one got."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        # While files move between the two, those in the run's folder are still the earlier run's.
        self._moving = folder.path / ".dino-moving"
        self._aside = folder.path / ".dino-replaced"
        self._is_waiting = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        self._put_back()
        try:
            yield
        finally:
            self._put_back()

    def set_aside(self) -> None:
        folder = self._folder
        if not folder.record_file.exists():
            return
        self._moving.mkdir()
        for path in (folder.record_file, folder.recipe):  # copied, so that the folder stays a run's
            if path.exists():
                with atomic_write(self._moving / path.name) as copy:
                    shutil.copyfile(path, copy)
        for path in folder.results():
            target = self._moving / path.relative_to(folder.path)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        self._moving.rename(self._aside)
        self._is_waiting = True

    def stepped(self, row: Row, seconds_left: float) -> None:
        if self._is_waiting:
            self._is_waiting = False
            shutil.rmtree(self._aside.rename(self._aside.with_name(PARTIAL_PREFIX + "replaced")))

    def _put_back(self) -> None:
        if self._aside.exists():
            for path in self._folder.results():
                path.unlink()
            self._aside.rename(self._moving)
        if not self._moving.exists():
            return
        kept = RunFolder(self._moving)
        if results := kept.results():
            log.warning(f"The new run took no step, so {self._folder.path} keeps the earlier one.")
        for path in (*results, kept.record_file, kept.recipe):
            if path.exists():
                path.replace(self._folder.path / path.relative_to(self._moving))
        shutil.rmtree(self._moving)
