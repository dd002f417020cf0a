"""Tags: any number of labels for each image, each with its own probability (multi-label classification)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinocli.data.image_set import Column, Indices
from dinocli.data.label_values import NO_TAG, TAG_SEPARATOR, are_tags, tags_of
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import Row, Schema
from dinocli.errors import UserError, abbreviate, counted
from dinocli.evaluation.scores import average_precision
from dinocli.heads.calibration import FEWEST_TO_CALIBRATE, Counts, odds_of, platt_scaling
from dinocli.heads.linear import LinearHead, TrainingSet
from dinocli.heads.probe import rarest_of
from dinocli.tasks.pooled import SHARED_COLUMNS, CardPlace, Fitted, PooledTask
from dinocli.tasks.tallies import CountTally
from dinocli.tasks.task import Check, Request

_THRESHOLD = 0.5
_FEWEST_TO_SCORE = 2  # held-out examples with a tag, and without it


class TagHead(LinearHead):
    """Its values are the tags' probabilities."""

    odds: Tensor  # for each tag, as `Counts` takes them for its presence and its absence

    def activate(self, scores: Tensor) -> Tensor:
        return scores.sigmoid()


class _TagCounts:
    """Each tag is counted as one of two classes."""

    def __init__(self, odds: Tensor) -> None:
        self._counts = [Counts(each) for each in odds]
        self.groups = self._counts[0].groups
        self.images = self._counts[0].images

    def add(self, group: str, probabilities: list[float], is_unfamiliar: bool = False) -> None:
        for counts, each in zip(self._counts, probabilities, strict=True):
            counts.add(group, [each, 1 - each], is_unfamiliar)

    def of(self, group: str | None = None) -> list[tuple[int, int, int]]:
        return [counts.of(group)[0] for counts in self._counts]


class Tagger(PooledTask):
    name = "tags"
    settings = frozenset({"counts", "page"})
    head_class = TagHead
    entry = "toggles"
    page_hint = "Each image stands under the tag that is most in doubt. Correct the guesses, or accept them."
    head: TagHead

    @classmethod
    def suits(cls, request: Request) -> bool:
        return are_tags(request.labelled.labels)

    @classmethod
    def check_labels(cls, labelled: Labelled, rows: Indices, source: str) -> None:
        present = tags_of(labelled.labels.take(rows)).present
        if not (present.any(0) & ~present.all(0)).any():
            raise UserError(f"{source}: every example has the same tags. Give some that differ.")
        if (blank := int((labelled.labels.codes < 0).sum())) and present.any(1).all():
            raise UserError(
                f"{source} has {counted(blank, 'image')} with nothing entered. That could mean no tag, or "
                f"not yet labelled. For no tag, enter `{NO_TAG}`, or 0 in a tag's column. Remove the other "
                "rows."
            )

    @classmethod
    def fit_head(cls, data: TrainingSet, labels: Column) -> Fitted:
        names, present = tags_of(labels)
        targets = torch.from_numpy(present).float()
        (weights, bias), scores = data.fit_ridge(targets, strata=rarest_of(present))
        is_held = scores[:, 0].isfinite()
        slopes, shifts = platt_scaling(scores[is_held], targets[is_held])
        held_out = (slopes * scores + shifts).sigmoid()
        is_calibrated = int(is_held.sum()) >= FEWEST_TO_CALIBRATE
        precisions = {
            name: average_precision(truth, chances)
            if is_calibrated and min(truth.sum(), (~truth).sum()) >= _FEWEST_TO_SCORE
            else None
            for name, truth, chances in zip(
                names, present[is_held].T, held_out[is_held].T.numpy(), strict=True
            )
        }
        known = [each for each in precisions.values() if each is not None]
        facts = {
            "average_precision": precisions,
            "mean_average_precision": float(np.mean(known)) if known else None,
            "calibrated": is_calibrated,
        }
        odds = torch.stack([odds_of(torch.stack([each, 1 - each], 1)) for each in held_out[is_held].T])
        head = TagHead(data.head_tensors(weights * slopes, bias * slopes + shifts) | {"odds": odds})
        return Fitted(head, names, facts, targets, held_out)

    @classmethod
    def quality_in_words(cls, facts: dict[str, Any], is_saved: bool) -> str:
        precisions = facts["average_precision"]
        sentences = []
        if known := [f"{each:.0f}% for {name}" for name, each in precisions.items() if each is not None]:
            mean = facts["mean_average_precision"]
            sentences.append(
                f"Average precision on those held out: {abbreviate(known, 8)} (mean {mean:.0f}%)."
            )
        if unknown := [name for name, each in precisions.items() if each is None]:
            sentences.append(
                f"There are too few examples with and without {abbreviate(unknown, 8)} for a test."
            )
        return " ".join(sentences)

    @property
    def columns(self) -> Schema:
        own = {f"{key}_{name}": kind for name in self.names for key, kind in (("p", float), ("has", bool))}
        return {"label": str} | own | SHARED_COLUMNS

    def answer(self, values: list[float], given: list[float] | None) -> Row:
        chances = dict(zip(self.names, given or values, strict=True))
        row: Row = {
            "label": TAG_SEPARATOR.join(name for name in chances if chances[name] > _THRESHOLD) or NO_TAG
        }
        for name, chance in chances.items():
            row |= {f"p_{name}": round(chance, 4), f"has_{name}": chance > _THRESHOLD}
        return row

    def tally(self) -> CountTally:
        return CountTally(self.names, _TagCounts(self.head.odds), self.facts["calibrated"])

    def card(self, answer: Row) -> CardPlace:
        margins = [abs(answer[f"p_{name}"] - _THRESHOLD) for name in self.names]
        name = self.names[place := int(np.argmin(margins))]
        return CardPlace(place, margins[place], f"{name} {answer[f'p_{name}']:.0%}", answer["label"])

    def graph_outputs(self, values: Tensor) -> dict[str, Tensor]:
        return {"probabilities": values, "present": values > _THRESHOLD}

    def compare(self, ours: Tensor, theirs: Tensor) -> Check:
        return Check(float((ours - theirs).abs().max()), torch.equal(ours > _THRESHOLD, theirs > _THRESHOLD))
