"""What a run remembers besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

# For each labelled image: 1 right, 0 wrong, or NOT_ASKED. For masks, each query's overlaps.
Outcomes = npt.NDArray[np.integer[Any]]
SCORES = {"knn_top1": "k-NN top-1", "miou": "mIoU"}  # an evaluation has one, or without labels none
NOT_ASKED = -1
COPIES = "copies"
CHECKS_IN_A_ROW = 5  # that make a collapse; a guess, so that one odd batch does not


def score_in(figures: Mapping[str, float]) -> float:
    return next((figures[key] for key in SCORES if key in figures), -1)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    steady_steps: int = 0
    steady_seconds: float = 0.0
    skipped_steps: int = 0
    backbone_steps: int = 0  # those that changed it
    collapse: str | None = None
    collapse_checks: int = 0
    collapse_streak: int = 0
    course: list[tuple[int, int]] = field(default_factory=list)  # only while the clock decides the length
    durations: dict[str, float] = field(default_factory=dict)  # of the latest evaluation, probe and save
    costs: dict[str, dict[str, float]] = field(default_factory=dict)  # of a "teacher" and its "student"
    unreadable: dict[str, str] = field(default_factory=dict)
    # Each by "start" and "last", and with labels by "best" and the plan's other baselines. The linear
    # probe's outcomes have ".linear" after the name. COPIES has a code for each labelled image, which its
    # copies share, or -1.
    evaluations: dict[str, dict[str, float]] = field(default_factory=dict)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)

    @property
    def is_evaluated(self) -> bool:
        return self.evaluations.get("last", {}).get("step") == self.step

    @property
    def collapse_checked(self) -> bool:
        """Whether there is an answer: a collapse, or enough checks with a healthy last one."""
        return bool(self.collapse) or (self.collapse_checks >= CHECKS_IN_A_ROW and not self.collapse_streak)

    def keep(self, name: str, figures: Mapping[str, float], outcomes: Outcomes | None) -> None:
        self.evaluations[name] = {"step": self.step, **figures}
        if outcomes is not None:
            self.outcomes[name] = outcomes

    def record(self, figures: dict[str, float], outcomes: Outcomes | None) -> bool:
        """Returns whether it is the best so far."""
        is_best = score_in(figures) > score_in(self.evaluations.get("best", {}))
        for name, applies in (("start", self.step == 0), ("best", is_best), ("last", True)):
            if applies:
                self.keep(name, figures, outcomes)
        return is_best
