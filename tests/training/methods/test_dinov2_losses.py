import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dinocli.errors import UserError
from dinocli.training.methods.dinov2.losses import PrototypeLoss, centered, koleo_sum, moved_center, sinkhorn
from tests import plain

seeds, temperatures = st.integers(0, 2**31), st.floats(0.02, 1)


def unit(seed, *shape):
    return F.normalize(torch.randn(*shape, generator=torch.Generator().manual_seed(seed)), dim=-1)


def distribution(targets, rows):
    return torch.cat(list(targets.probabilities(rows)))


def entropy(probabilities):
    return torch.special.entr(probabilities).sum(-1)


def cross_entropy(student_logits, teacher_logits, temperature):
    """Through the tiled loss, with prototypes that pass the logits straight on."""
    identity = torch.eye(student_logits.shape[-1])
    loss = PrototypeLoss(identity, temperature, torch.float32, torch.tensor(1.0))
    targets = centered(identity, temperature, torch.zeros(len(identity)))
    return loss(student_logits[:, None], teacher_logits[:, None], targets, torch.ones(len(student_logits)), 1)


@given(seeds, st.integers(1, 40), st.integers(1, 50), temperatures, st.floats(0.1, 30))
def test_every_distribution_sums_to_one(seed, count, k, temperature, gain):
    rows, prototypes = unit(seed, count, 8), gain * unit(seed + 1, k, 8)
    for targets in (
        sinkhorn(prototypes, temperature, rows),
        centered(prototypes, temperature, unit(seed, k)),
    ):
        torch.testing.assert_close(distribution(targets, rows).sum(-1), torch.ones(count))


@given(seeds, st.sampled_from([1, 4, 20]))
def test_sinkhorn_equals_the_literal_rounds_even_where_they_overflow_float32(seed, gain):
    rows, prototypes = unit(seed, 24, 8), gain * unit(seed + 1, 30, 8)
    expected = (rows.double() @ prototypes.double().T / 0.04).exp()
    for _ in range(3):
        expected = expected / expected.sum(0)
        expected = expected / expected.sum(1, keepdim=True)
    torch.testing.assert_close(
        distribution(sinkhorn(prototypes, 0.04, rows), rows), expected.float(), atol=2e-4, rtol=0
    )


@given(seeds, temperatures)
def test_cross_entropy_is_the_entropy_at_best_and_falls_toward_the_teacher(seed, temperature):
    student, teacher = unit(seed, 5, 12), unit(seed + 1, 5, 12)
    far, nearer, same = (
        cross_entropy(student.lerp(teacher, share), teacher, temperature) for share in (0, 0.5, 1)
    )
    assert far > nearer > same >= 0
    torch.testing.assert_close(same, entropy((teacher / temperature).softmax(-1)).sum(), atol=1e-4, rtol=1e-4)


@given(seeds, st.floats(0.05, 1), st.floats(0.1, 0.9))
def test_a_lower_temperature_lowers_the_entropy(seed, temperature, share):
    rows, prototypes = unit(seed, 6, 8), unit(seed + 1, 20, 8)
    warm, cool = (
        distribution(centered(prototypes, t, torch.zeros(20)), rows)
        for t in (temperature, share * temperature)
    )
    assert (entropy(cool) < entropy(warm)).all()


@given(seeds)
def test_a_constant_batch_draws_the_centre_to_its_mean(seed):
    rows, prototypes, center = unit(seed, 6, 8), unit(seed + 1, 20, 8), torch.zeros(20)
    mean = (rows @ prototypes.T).mean(0)
    torch.testing.assert_close(moved_center(center, prototypes, rows, 0.9), 0.1 * mean)
    for _ in range(200):
        center = moved_center(center, prototypes, rows, 0.9)
    torch.testing.assert_close(center, mean)


@given(seeds, st.integers(1, 20), st.integers(1, 9))
def test_koleo_looks_within_groups_weighted_by_size(seed, images, group):
    cls = 3 * unit(seed, images, 2, 6)
    expected = sum(plain.koleo(crop, group) for crop in cls.unbind(1))
    assert float(koleo_sum(cls, group) / images) == pytest.approx(float(expected), abs=1e-5)


def test_koleo_finds_the_nearest_among_tokens_that_are_nearly_equal():
    cls = unit(0, 1, 1, 32) + 1e-4 * unit(1, 16, 1, 32)
    assert float(koleo_sum(cls, 16) / 16) == pytest.approx(
        float(plain.koleo(cls[:, 0].double(), 16)), abs=1e-3
    )


def test_koleo_stays_finite_on_equal_tokens():
    cls = torch.ones(4, 2, 6, requires_grad=True)
    loss = koleo_sum(cls, 4)
    loss.backward()
    assert loss.isfinite() and cls.grad.isfinite().all()


@pytest.mark.parametrize("temperature", [0, -0.1, float("nan")])
def test_a_temperature_must_be_positive(temperature):
    prototypes = unit(0, 5, 4)
    for build in (
        lambda: centered(prototypes, temperature, torch.zeros(5)),
        lambda: sinkhorn(prototypes, temperature, prototypes),
        lambda: PrototypeLoss(prototypes, temperature, torch.float32, torch.tensor(1.0)),
    ):
        with pytest.raises(UserError, match="temperature must be above 0"):
            build()


def test_mismatched_shapes_say_so():
    with pytest.raises(UserError, match="do not match"):
        cross_entropy(unit(0, 3, 4), unit(0, 2, 4), 0.1)
    with pytest.raises(UserError, match="do not fit"):
        cross_entropy(unit(0, 3, 4), unit(0, 3, 5), 0.1)


def test_a_loss_whose_gradient_is_precomputed_cannot_be_scaled_afterwards():
    loss = cross_entropy(unit(0, 3, 4).requires_grad_(), unit(1, 3, 4), 0.1)
    with pytest.raises(RuntimeError, match="may not scale"):
        (loss / 2).backward()
