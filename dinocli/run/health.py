"""Signs of how training is going that need no labels."""

from collections.abc import Mapping

import torch

from dinocli.errors import DinoError, log
from dinocli.features.embedder import Vectors
from dinocli.plan.length import usual_log_every
from dinocli.plan.plan import Plan
from dinocli.run.progress import CHECKS_IN_A_ROW, Progress

# Guesses. A fresh model says the same of every image for some steps, and one bad step proves nothing.
_EARLIEST_CHECK, _BAD_STEPS_IN_A_ROW = 20, 5


def effective_rank(features: Vectors) -> float:
    """RankMe (Garrido et al. 2023): the exponential of the entropy of the singular values."""
    singular = torch.linalg.svdvals(torch.from_numpy(features).double())
    return float(torch.special.entr(singular / singular.sum().clamp_min(1e-30)).sum().exp())


class HealthWatch:
    """Looks for a collapse, however seldom the run logs, and for steps that are not finite."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress = plan, progress
        self._has_warned = False
        self._bad_steps = 0

    def is_due(self, step: int) -> bool:
        steps = self._plan.schedule.course.total(step - 1)
        frozen, warmup = self._plan.schedule.warmups(steps)
        return step > max(frozen or warmup, _EARLIEST_CHECK) and (
            step % usual_log_every(steps) == 0 or step == steps
        )

    def record(self, figures: Mapping[str, float], finite: bool, loss_scale: float, saved_step: int) -> None:
        """Call after `progress.step` has moved on."""
        progress = self._progress
        progress.skipped_steps += not finite
        progress.backbone_steps += finite and self._plan.schedule.trains_backbone(progress.step - 1)
        if finite and self.is_due(progress.step) and self._plan.method.bounds():
            self._check_collapse(figures)
        # In fp16, overflow is how the loss scale finds its level.
        self._bad_steps = 0 if finite or loss_scale > 1 else self._bad_steps + 1
        if self._bad_steps == _BAD_STEPS_IN_A_ROW:
            raise DinoError(
                f"The loss or gradient was not finite for {_BAD_STEPS_IN_A_ROW} steps in a row, up to step "
                f"{progress.step:,}. The files of step {saved_step:,} are untouched. "
                "Resume with --precision fp32, or start again with a lower optimizer.lr."
            )

    def _check_collapse(self, figures: Mapping[str, float]) -> None:
        progress, found = self._progress, self._plan.method.collapse(figures)
        progress.collapse_checks += 1
        progress.collapse_streak = progress.collapse_streak + 1 if found else 0
        progress.collapse = found.kind if found and progress.collapse_streak >= CHECKS_IN_A_ROW else None
        if found and progress.collapse and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Step {progress.step:,}: the model gives every image the same output ({found.kind}). "
                f"{found.advice}"
            )

    def check_trained(self) -> None:
        if not self._progress.backbone_steps:
            raise DinoError(
                "No step trained the backbone, because the loss or gradient was never finite. Start again "
                "with --precision fp32 --overwrite, and check that the images are not blank."
            )
