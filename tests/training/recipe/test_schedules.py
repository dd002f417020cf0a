import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import make_plan


def paper(images, steps, *overrides):
    """The scheduled values of the paper's recipe, as a function of the step."""
    plan = make_plan(images, "optimizer.lr=0.004", f"train.steps={steps}", *overrides, recipe="dinov2-vitl16")
    schedule, method = plan.schedule, plan.method
    return lambda step: SimpleNamespace(
        backbone_frozen=not schedule.trains_backbone(step),
        lr=schedule.lr(step),
        prototype_lr=schedule.lr(step)
        * (step >= schedule.step_budget.steps_in(method.held_for("cls.prototypes"), step)),
        weight_decay=schedule.weight_decay.at(step),
        **method.scheduled(step),
    )


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("lr", {0: 0, 5000: 0.002, 10_000: 0.004, 32_500: 0.002 * (1 + math.sqrt(0.5)), 99_999: 1e-6}),
        ("prototype_lr", {999: 0, 1000: 0.0004}),
        ("weight_decay", {0: 0.04, 25_000: 0.22 - 0.18 * math.sqrt(0.5), 99_999: 0.4}),
        ("momentum", {0: 0.992, 50_000: 0.996, 99_999: 1}),
        ("teacher_temperature", {0: 0.04, 10_000: 0.05, 30_000: 0.07, 99_999: 0.07}),
    ],
)
def test_the_papers_schedules(images, name, points):
    values_at = paper(images, 100_000)
    assert {step: getattr(values_at(step), name) for step in points} == pytest.approx(points, rel=1e-4)


@given(steps=st.integers(1, 50), warmup=st.integers(0, 100))
def test_values_stay_between_their_ends_at_any_length(images, steps, warmup):
    values_at = paper(images, steps, f"optimizer.lr.warmup={warmup}%")
    for values in (values_at(step) for step in range(steps)):
        assert (
            0 <= values.lr <= 0.004
            and 0.992 <= values.momentum <= 1
            and 0.04 <= values.teacher_temperature <= 0.07
        )


def test_a_number_is_constant_and_a_duration_may_be_steps(images):
    values_at = paper(images, 100, "teacher.momentum=0.9", "optimizer.lr.warmup=4")
    assert {values_at(step).momentum for step in range(100)} == {0.9}
    assert values_at(1).lr == 0.001


def test_the_rate_starts_its_schedule_after_the_head_warm_up(images):
    values_at = paper(images, 120, "optimizer.head_warmup=20")
    values = [values_at(step) for step in (19, 20, 30)]
    assert [(each.backbone_frozen, each.lr) for each in values] == [(True, 1e-3), (False, 0), (False, 0.004)]
