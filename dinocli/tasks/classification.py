"""Classes: one label for each image, with its probability."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinocli.data.image_set import Column, Indices
from dinocli.data.label_values import could_be_numbers
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.rows import Row, Schema
from dinocli.errors import abbreviate, counted, log
from dinocli.evaluation.splits import check_references
from dinocli.heads.calibration import FEWEST_TO_CALIBRATE, Counts
from dinocli.heads.classes import ClassHead, fit_classes, is_suspect
from dinocli.heads.linear import TrainingSet
from dinocli.heads.picking import uncertainty
from dinocli.heads.spreading import Sample
from dinocli.tasks.pooled import CardPlace, Fitted, PooledTask
from dinocli.tasks.tallies import CountTally
from dinocli.tasks.task import Check


class _ClassTally(CountTally):
    """It also counts the labels themselves, where the estimate sums probabilities."""

    def __init__(self, task: "Classifier") -> None:
        super().__init__(task.names, Counts(task.head.odds), task.facts["calibrated"])
        self._labels = dict.fromkeys(task.names, 0)

    def add(self, group: str, answer: Row, values: list[float]) -> None:
        super().add(group, answer, values)
        self._labels[answer["label"]] += 1

    def summary(self) -> dict[str, Any]:
        return {"labels": self._labels} | super().summary()


class Classifier(PooledTask):
    name = "classes"
    settings = frozenset({"counts", "page"})
    head_class = ClassHead
    entry = "choice"
    page_hint = "Each class starts with its most doubtful guesses. Correct them, or accept them."
    head: ClassHead

    @classmethod
    def check_labels(cls, labelled: Labelled, rows: Indices, source: str) -> None:
        labels = labelled.labels.take(rows)
        check_references(labels, source)
        if could_be_numbers(labels):
            log.info(f"The labels of {source} are taken as classes. For a quantity, give --task numbers.")

    @classmethod
    def fit_head(cls, data: TrainingSet, labels: Column) -> Fitted:
        check_references(labels, "Among the images that could be read")
        names = list(labels.counts())
        codes = labels.recoded(names)
        head, held_out, estimate = fit_classes(data, codes)
        facts = {
            "classifier": "linear probe",
            "expected_accuracy": estimate and estimate.accuracy,
            "accuracy_interval": estimate and [estimate.low, estimate.high],
            "calibrated": estimate is not None,
        }
        return Fitted(head, names, facts, F.one_hot(torch.from_numpy(codes)).byte(), held_out)

    @classmethod
    def quality_in_words(cls, facts: dict[str, Any], is_saved: bool) -> str:
        if (accuracy := facts["expected_accuracy"]) is None:
            return (
                f"Fewer than {FEWEST_TO_CALIBRATE} can be held out, so its accuracy is not known and its "
                "confidence is not calibrated."
            )
        ends = facts.get("accuracy_interval")  # version 1 lacks it
        interval = f" (95% interval {ends[0]:.0f} to {ends[1]:.0f})" if ends else ""
        scope = "" if facts.get("unlabelled") and not is_saved else ", on images that are mixed as those were"
        return f"Expect about {accuracy:.0f}% of the guesses to be right{interval}{scope}."

    @property
    def columns(self) -> Schema:
        return {
            "label": str,
            "confidence": float,
            "nearest": str,
            "unfamiliar": bool,
            "runner_up": str,
            "given": bool,
        }

    def answer(self, values: list[float], given: list[float] | None) -> Row:
        ranked = np.argsort(np.negative(values), kind="stable")[:2].tolist()
        best = given.index(1) if given else ranked[0]
        return {
            "label": self.names[best],
            "confidence": 1.0 if given else round(values[best], 4),
            "runner_up": self.names[ranked[1] if ranked[0] == best else ranked[0]],
        }

    def tally(self) -> CountTally:
        return _ClassTally(self)

    def card(self, answer: Row) -> CardPlace:
        note = f"{answer['confidence']:.0%}, or {answer['runner_up']}"
        return CardPlace(self.names.index(answer["label"]), answer["confidence"], note, answer["label"])

    def graph_outputs(self, values: Tensor) -> dict[str, Tensor]:
        return {"probabilities": values}

    def compare(self, ours: Tensor, theirs: Tensor) -> Check:
        return Check(float((ours - theirs).abs().max()), bool(ours.argmax() == theirs.argmax()))

    def onnx_snippet(self, path: str) -> str:
        return super().onnx_snippet(path) + "label = classes[probabilities.argmax()]\n"

    @classmethod
    def uncertainty(cls, sample: Sample, labels: Column) -> Tensor:
        return uncertainty(sample, torch.from_numpy(labels.recoded(list(labels.counts()))))

    def suspects(self) -> list[dict[str, Any]]:
        """Those that the other examples contradict, the clearest first."""
        if self.examples is None or self.fitted is None:
            return []
        paths = self.examples.names()
        held_out = self.fitted.held_out
        labels = self.fitted.targets.argmax(1)
        own = held_out.gather(1, labels[:, None])[:, 0].tolist()
        found = [
            {
                "path": paths[at],
                "label": self.names[labels[at]],
                "likelier_label": self.names[held_out[at].argmax()],
            }
            for at in sorted(is_suspect(held_out, labels).nonzero()[:, 0].tolist(), key=own.__getitem__)
        ]
        if named := [f"{each['path']} ({each['label']}, or {each['likelier_label']}?)" for each in found]:
            log.warning(f"{counted(len(named), 'label looks', 'labels look')} wrong: {abbreviate(named)}.")
        return found
