"""What a run remembers besides its weights."""

from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from dinocli.run.monitor import Evaluation


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    steady_steps: int = 0
    steady_seconds: float = 0.0
    skipped_steps: int = 0
    collapse: str | None = None
    unreadable: dict[str, str] = field(default_factory=dict)
    # Each by "start", "best" and "last". Without labels there is no best.
    evaluations: dict[str, dict[str, float]] = field(default_factory=dict)
    outcomes: dict[str, npt.NDArray[np.int8]] = field(default_factory=dict)

    @property
    def is_evaluated(self) -> bool:
        return self.evaluations.get("last", {}).get("step") == self.step

    def record(self, evaluation: Evaluation) -> bool:
        """Returns whether it is the best so far."""
        best_so_far = self.evaluations.get("best", {}).get("knn_top1", -1)
        is_best = evaluation.figures.get("knn_top1", -1) > best_so_far
        for name, applies in (("start", self.step == 0), ("best", is_best), ("last", True)):
            if applies:
                self.evaluations[name] = {"step": self.step, **evaluation.figures}
                if evaluation.outcomes is not None:
                    self.outcomes[name] = evaluation.outcomes
        return is_best
