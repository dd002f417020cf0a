"""What a run remembers besides its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

Outcomes = npt.NDArray[np.int8]  # for each labelled image: 1 right, 0 wrong, or NOT_ASKED
NOT_ASKED = -1
CHECKS_IN_A_ROW = 5  # that make a collapse; a guess, so that one odd batch does not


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
    # probe's outcomes have ".linear" after the name.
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
        is_best = figures.get("knn_top1", -1) > self.evaluations.get("best", {}).get("knn_top1", -1)
        for name, applies in (("start", self.step == 0), ("best", is_best), ("last", True)):
            if applies:
                self.keep(name, figures, outcomes)
        return is_best
