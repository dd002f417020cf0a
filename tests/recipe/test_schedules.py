import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinocli.recipe.loading import load_recipe
from dinocli.recipe.schedules import values_at


def paper(steps, *overrides):
    return load_recipe("dinov2-vitl16", ["optimizer.lr=0.004", f"train.steps={steps}", *overrides])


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
def test_the_papers_schedules(name, points):
    recipe = paper(100_000)
    assert {step: getattr(values_at(recipe, step), name) for step in points} == pytest.approx(
        points, rel=1e-4
    )


@given(st.integers(1, 50), st.integers(0, 100))
def test_values_stay_between_their_ends_at_any_length(steps, warmup):
    recipe = paper(steps, f"optimizer.lr.warmup={warmup}%")
    for values in (values_at(recipe, step) for step in range(steps)):
        assert (
            0 <= values.lr <= 0.004
            and 0.992 <= values.momentum <= 1
            and 0.04 <= values.teacher_temperature <= 0.07
        )


def test_a_number_is_constant_and_a_duration_may_be_steps():
    recipe = paper(100, "teacher.momentum=0.9", "optimizer.lr.warmup=4")
    assert {values_at(recipe, step).momentum for step in range(100)} == {0.9}
    assert values_at(recipe, 1).lr == 0.001


def test_the_rate_starts_its_schedule_after_the_head_warm_up():
    recipe = paper(120, "optimizer.head_warmup=20")
    values = [values_at(recipe, step) for step in (19, 20, 30)]
    assert [(each.backbone_frozen, each.lr) for each in values] == [(True, 1e-3), (False, 0), (False, 0.004)]
