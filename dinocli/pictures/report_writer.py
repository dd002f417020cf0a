"""Keeping report.html up to date through a run."""

import json
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.decode.bad_files import BadFiles
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.errors import log
from dinocli.files import write_text
from dinocli.pictures.crop_sheet import crop_sheet, shown_bands
from dinocli.pictures.maps import patch_features, pca_pictures
from dinocli.pictures.model_sheets import map_size
from dinocli.pictures.report import SKIPPED_SHOWN, read_gallery, write_report
from dinocli.pictures.sheet import as_picture, data_uri, scaled
from dinocli.plan.plan import Plan
from dinocli.run.folder import RunFolder
from dinocli.run.listeners import Listener
from dinocli.run.monitor import Evaluation
from dinocli.run.progress import Progress
from dinocli.run.summary import summarise

_IMAGES, _NEIGHBOURS, _THUMBNAIL = 6, 4, 160
_WIDEST_SHEET = 1600


class ReportWriter(Listener):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._has_warned = False

    def started(self, plan: Plan, step: int) -> None:
        self._plan, self._gallery = plan, read_gallery(self._folder)

    def evaluated(self, evaluation: Evaluation, progress: Progress) -> None:
        self._try(lambda: self._draw(evaluation, progress.step))
        self._try(lambda: self._write(progress))

    def finished(self) -> None:
        self._try(lambda: write_report(self._folder))

    def _try(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # whatever it was, the run matters more than its report
            if not self._has_warned:
                log.warning(
                    f"The report could not be drawn ({type(error).__name__}: {error}). Training goes on."
                )
            self._has_warned = True

    def _write(self, progress: Progress) -> None:
        self._gallery |= {
            "step": progress.step,
            "summary": summarise(self._plan, progress, 0),
            "skipped": dict(islice(progress.unreadable.items(), SKIPPED_SHOWN)),
            "skipped_count": len(progress.unreadable),
        }
        write_text(self._folder.gallery, json.dumps(self._gallery))
        write_report(self._folder)

    def _draw(self, evaluation: Evaluation, step: int) -> None:
        plan, embedder, sample = self._plan, evaluation.embedder, evaluation.sample
        bands = shown_bands(plan.recipe.data)

        def read(row: int) -> Tensor:
            image = decode(sample, row, plan.decoding, max(map_size(embedder), _THUMBNAIL), DecodeIssues())
            return torch.zeros(1, 1, plan.model.arch.channels, dtype=torch.uint8) if image is None else image

        def thumbnail(row: int) -> dict[str, Any]:
            return {
                "path": sample.name(row),
                "uri": data_uri(scaled(as_picture(read(row), bands), _THUMBNAIL)),
            }

        chosen = np.unique(np.linspace(0, len(sample) - 1, _IMAGES).astype(int)).tolist()
        maps = pca_pictures([patch_features(embedder, read(row), map_size(embedder)) for row in chosen])
        vectors = F.normalize(torch.from_numpy(evaluation.sample_vectors), dim=-1)
        cosines = vectors[chosen] @ vectors.T
        cosines[range(len(chosen)), chosen] = -torch.inf
        nearest = cosines.topk(min(_NEIGHBOURS, len(sample) - 1)).indices.tolist()
        self._gallery["now" if step else "start"] = {
            "step": step,
            "images": list(map(thumbnail, chosen)),
            "maps": [
                {
                    "path": sample.name(row),
                    "uri": data_uri(picture, "PNG"),
                    "aspect": picture.width / picture.height,
                }
                for row, picture in zip(chosen, maps, strict=True)
            ],
            "neighbours": [list(map(thumbnail, rows)) for rows in nearest],
        }
        if "crops" not in self._gallery:
            sheet = crop_sheet(plan, 4, BadFiles(len(plan.images), plan.decoding, silent=True))
            self._gallery["crops"] = data_uri(scaled(sheet, min(max(sheet.size), _WIDEST_SHEET)))
