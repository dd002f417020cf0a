"""A run's folder: what is in it, and who may write there."""

import json
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from dinocli import ranks
from dinocli.data.sources.folders import RUN_MARKER
from dinocli.errors import UserError
from dinocli.files import LOCK, PARTIAL_PREFIX, check_version, read_text, write_text
from dinocli.plan.plan import Plan
from dinocli.recipe.keys import flatten, to_yaml
from dinocli.weights.checkpoint_files import checkpoints_in
from dinocli.weights.native import BEST, LAST

VERSION = 2


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.metrics = path / "metrics.jsonl"
        self.best, self.last = path / BEST, path / LAST
        self.report, self.gallery = path / "report.html", path / "report-data.json"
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
            record = dict(json.loads(read_text(self.record_file)))
        except (ValueError, TypeError) as error:
            raise UserError(
                f"{self.record_file} is damaged. Restore it, or start again with --overwrite."
            ) from error
        check_version(self.record_file, record.get("format_version"), VERSION)
        record.setdefault("given", list(record.get("requested", ())))  # version 1 does not list them
        for recipe in ("requested", "resolved"):
            record.get(recipe, {}).setdefault("data.fit", "crop")  # version 1 had no other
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
            "ranks": ranks.count(),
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
