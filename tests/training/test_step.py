import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from dinocli.data.decode.decoding import BadFiles
from dinocli.errors import UserError
from dinocli.hardware import Hardware
from dinocli.training.augment import MIRROR
from dinocli.training.learner import Learner
from dinocli.training.methods.base import move_towards
from dinocli.training.optimizer import param_group
from dinocli.training.passes import ImagePasses
from tests.helpers import assert_all_close, gradients_of, make_plan, part_of
from tests.plain import PlainLearner
from tests.support.steps import first_gradients, similarity, trained


def assert_same_state(one, other):
    for part, within in (("teacher.", 1e-5), ("center.", 1e-5), ("student.", 1e-4)):
        assert_all_close(part_of(one, part), part_of(other, part), within)


@pytest.mark.parametrize("balance", ["centering", "sinkhorn"])
@pytest.mark.parametrize(("micro_batch", "group"), [(4, 16), (4, 4), (3, 5)])
def test_micro_batches_change_nothing(images, balance, micro_batch, group):
    whole, sliced = (
        make_plan(
            images,
            f"teacher.balance={balance}",
            f"loss.koleo_group={group}",
            "head={width: 1024, bottleneck: 256}",  # a tiny head's gradients dwarf an absolute bound
            f"train.micro_batch_size={size}",
        )
        for size in (16, micro_batch)
    )
    assert_all_close(first_gradients(whole), first_gradients(sliced), 1e-5)
    assert_same_state(trained(Learner(whole), whole), trained(Learner(sliced), sliced))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [
            "teacher.balance=sinkhorn",
            "model={registers: 3, ffn: swiglu}",
            "head={patch_prototypes: 24, gain: per_prototype}",
        ],
        [
            "teacher.balance=none",
            "crops.local.count=0",
            "train.batch_size=19",
            "train.activation_checkpointing=true",
        ],
        [
            "model={layerscale: null, drop_path_shape: rising}",
            "loss={ibot: 0, koleo: 0}",
            "head.gain=fixed",
            # Gradients this small come near Adam's ε, where a larger rate magnifies their rounding.
            "optimizer={clip_by: tensor, clip: 0.1, lr: 2e-4}",
        ],
        ["loss={dino: 0.5, ibot: 2, koleo: 0.3}", "optimizer.freeze_prototypes=2", "masks.probability=1"],
        ["model.frozen_blocks=1", "loss.ibot=0"],
        ["model.frozen_blocks=2"],
        ["model={frozen_blocks: 1, ffn: swiglu}", "loss.ibot=0", "train.activation_checkpointing=true"],
    ],
)
def test_the_tuned_step_equals_the_plain_one(images, overrides, monkeypatch):
    monkeypatch.setattr("dinocli.training.methods.dinov2.losses.tile_rows", lambda _: 7)
    plan = make_plan(images, "train.micro_batch_size=4", *overrides)
    twin = PlainLearner(plan)
    twin.gradients(next(plan.training_batches()))
    assert_all_close(first_gradients(plan), gradients_of(twin.student), 1e-4, 1e-4)
    twin = PlainLearner(plan)
    assert_same_state(trained(Learner(plan), plan), trained(twin, plan))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_gives_nearly_the_same_gradients(images, precision):
    plan = make_plan(images, f"train.precision={precision}", "loss.koleo=0")
    learner = Learner(plan)
    learner.optimizer.loss_scale.load_state_dict({"scale": 64})
    scale = learner.optimizer.loss_scale.value
    assert scale == (64 if precision == "fp16" else 1)
    exact, rounded = first_gradients(make_plan(images, "loss.koleo=0")), first_gradients(plan, learner)
    assert similarity(exact, rounded) > 0.99
    assert 1e-5 < (exact["backbone.pos_embed"] - rounded["backbone.pos_embed"] / scale).abs().max() < 0.5


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and result.shape[-1] == 999:
            self.rows = max(self.rows, result.numel() // 999)
        return result


@pytest.mark.parametrize("balance", ["centering", "sinkhorn"])
def test_logits_exist_only_a_tile_at_a_time(images, balance, monkeypatch):
    monkeypatch.setattr("dinocli.training.methods.dinov2.losses.tile_rows", lambda _: 36)
    plan = make_plan(images, "head.prototypes=999", f"teacher.balance={balance}")
    with LargestLogits() as watch:
        Learner(plan).step(next(plan.training_batches()), with_health=True)
    assert watch.rows == 36


@pytest.mark.parametrize("overrides", [[], ["model={depth: 6, frozen_blocks: 4}", "loss.ibot=0"]])
def test_the_work_done_is_the_work_counted_and_less_than_the_plain_steps(images, overrides, monkeypatch):
    plan = make_plan(images, "train.precision=bf16", "crops.global.size=32", "head.width=32", *overrides)
    monkeypatch.setattr(
        "dinocli.model.vit.cpu_blocks.cpu_has_bf16", lambda: False
    )  # the counter misses oneDNN
    counted = []
    for learner in (Learner(plan), PlainLearner(plan)):
        with FlopCounterMode(display=False) as counter:
            learner.step(next(plan.training_batches()))
        counted.append(counter.get_total_flops())
    assert counted[0] == pytest.approx(plan.workload.step_flops(), rel=0.15)
    assert counted[0] < 0.9 * counted[1]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        [
            "model={registers: 2, ffn: swiglu, layerscale: null}",
            "head={patch_prototypes: 9, gain: per_prototype}",
        ],
    ],
)
def test_parameters_are_counted_exactly(images, overrides):
    plan = make_plan(images, *overrides)
    network = plan.first_network()
    sizes = tuple(sum(p.numel() for p in part.parameters()) for part in (network.backbone, network.heads))
    assert plan.workload.parameter_counts == sizes


@pytest.mark.parametrize("balance", ["centering", "sinkhorn"])
def test_a_step_reads_nothing_back_from_the_device(images, balance):
    # Meta tensors have no values, so any read, or any tensor left on the CPU, fails.
    plan = make_plan(images, f"teacher.balance={balance}", "train.micro_batch_size=8")
    learner = Learner(
        replace(plan, execution=replace(plan.execution, hardware=Hardware(torch.device("meta"), "fp32")))
    )
    batch = next(plan.training_batches())
    figures = learner.start_step(replace(batch, pixels=batch.pixels.to("meta")), with_health=True)
    assert figures.values.is_meta


@given(momentum=st.floats(0, 1))
def test_a_teacher_update_multiplies_the_distance_by_the_momentum(images, momentum):
    learner = Learner(make_plan(images))
    for parameter in learner.teacher.network.parameters():
        parameter += 1
    move_towards(
        learner.teacher.network.parameters(), learner.student.parameters(), torch.tensor(1 - momentum)
    )
    for teacher, student in zip(
        learner.teacher.network.parameters(), learner.student.parameters(), strict=True
    ):
        torch.testing.assert_close(teacher - student, torch.full_like(teacher, momentum), atol=1e-6, rtol=0)


def with_global(batch, **changes):
    return replace(batch, views=batch.views | {"global": replace(batch.views["global"], **changes)})


def test_with_no_mask_ibot_is_zero_and_the_patch_centre_stays(images):
    plan = make_plan(images)
    learner, batch = Learner(plan), next(plan.training_batches())
    learner.teacher.centers["patch"].fill_(0.25)
    assert learner.step(with_global(batch, masks=np.zeros_like(batch.views["global"].masks)))["ibot"] == 0
    assert (learner.teacher.centers["patch"] == 0.25).all() and learner.teacher.centers["cls"].any()


def test_ibot_ignores_unmasked_patches(images):
    plan = make_plan(images)
    batch = next(plan.training_batches())
    view = batch.views["global"]
    other = view.params.copy()
    other[~view.masks.any(axis=2), MIRROR] = 1 - other[~view.masks.any(axis=2), MIRROR]
    before, after = (
        Learner(plan).gradients(with_global(batch, params=params)) for params in (view.params, other)
    )
    assert len(before.targets.rows["patch"]) == view.masks.sum()
    assert before.terms["ibot"] == after.terms["ibot"] and before.terms["dino"] != after.terms["dino"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_that_is_not_finite_changes_nothing(images, device):
    plan = make_plan(images, device=device)
    learner = trained(Learner(plan), plan, 2)
    before, augment = (
        {name: tensor.clone() for name, tensor in learner.state().items()},
        learner.augment,
    )
    learner.augment = lambda *crops: augment(*crops) * torch.nan
    assert not learner.step(next(plan.training_batches(2)))["finite"]
    assert_all_close(learner.state(), before, 0)


def test_running_out_of_memory_halves_the_micro_batch(images, caplog):
    plan = make_plan(images)
    learner = Learner(plan)
    augment, limit = learner.augment, 4

    def scarce(pixels, view, crops):
        if view.count == 3 and len(crops.slots) > limit:  # after the global crops have added gradients
            raise torch.OutOfMemoryError
        return augment(pixels, view, crops)

    learner.augment = scarce
    assert_all_close(first_gradients(plan, learner), first_gradients(plan), 1e-5, 1e-4)
    assert "micro-batches of 4" in caplog.text
    limit = 0
    with pytest.raises(UserError, match="activation_checkpointing"):
        first_gradients(plan, learner)


class ScarceMemory(torch.autograd.graph.saved_tensors_hooks):
    """Counts the bytes that autograd keeps for a backward pass, and fails above a limit."""

    def __init__(self, limit=math.inf):
        self.held = 0
        self.peak = 0

        def pack(tensor):
            if self.held + tensor.nbytes > limit:
                raise torch.OutOfMemoryError
            self.held += tensor.nbytes
            self.peak = max(self.peak, self.held)
            kept = tensor.detach()
            weakref.finalize(kept, self.release, tensor.nbytes)
            return kept

        super().__init__(pack, lambda kept: kept)

    def release(self, size):
        self.held -= size


@pytest.mark.parametrize("recipe", ["refine", "distill", "scratch"])
def test_a_loss_over_the_whole_batch_recovers_from_running_out_of_memory(
    images, weights, monkeypatch, recipe
):
    monkeypatch.setattr("dinocli.model.vit.cpu_blocks.suits", lambda *_: False)  # they keep their own tensors
    start = {"refine": f"model.init={weights}", "distill": f"distill.teacher={weights}"}.get(
        recipe, "train.seed=0"
    )
    plan = make_plan(images, start, "train={steps: 2, batch_size: 36, precision: fp32}", recipe=recipe)
    learner = Learner(plan)
    learner.teacher.prepare(ImagePasses(learner, BadFiles(36, plan.decoding), lambda *_: None))
    with (ample := ScarceMemory()):
        expected = first_gradients(plan, learner)
    with ScarceMemory(ample.peak / 2):
        assert_all_close(first_gradients(plan, learner), expected, 1e-5, 1e-3)
    assert learner.execution.micro_batch <= 16


def test_frozen_blocks_and_the_embeddings_stay_and_all_above_them_moves(images):
    plan = make_plan(images, "model.frozen_blocks=1")
    start, learner = plan.first_network().backbone.state_dict(), trained(Learner(plan), plan)
    for network in (learner.student, learner.teacher.network):
        for name, tensor in network.backbone.state_dict().items():
            assert torch.equal(tensor, start[name]) != name.startswith(("blocks.1", "blocks.2", "norm")), name


def test_frozen_tokens_past_the_bound_are_computed_again(images, monkeypatch):
    plan = make_plan(images, "model.frozen_blocks=1", "loss.ibot=0", "train.micro_batch_size=4")
    kept = first_gradients(plan)
    monkeypatch.setattr("dinocli.training.step._SHARED_BYTES", 1)
    assert_all_close(first_gradients(plan), kept, 0)


def test_the_head_warm_up_leaves_the_backbone_alone(images):
    plan = make_plan(images, "optimizer.head_warmup=3")
    start, learner = plan.first_network(), trained(Learner(plan), plan)
    assert_all_close(learner.result().state_dict(), start.backbone.state_dict(), 0)
    assert not torch.equal(learner.student.heads["cls"].prototypes, start.heads["cls"].prototypes)
    learner.step(next(plan.training_batches(3)))
    assert not torch.equal(learner.student.backbone.norm.weight, start.backbone.norm.weight)


@pytest.mark.parametrize(
    ("name", "scale", "decays", "is_prototype"),
    [
        ("backbone.patch_embed.proj.weight", 0.9**13 * 0.2, True, False),
        ("backbone.pos_embed", 0.9**13, True, False),
        ("backbone.cls_token", 0.9**13, True, False),
        ("backbone.blocks.0.attn.qkv.weight", 0.9**12, True, False),
        ("backbone.blocks.11.attn.qkv.bias", 0.9, False, False),
        ("backbone.blocks.11.norm1.weight", 0.9, False, False),
        ("backbone.blocks.11.ls1.gamma", 0.9, False, False),
        ("backbone.norm.weight", 1, False, False),
        ("heads.cls.mlp.0.weight", 1, True, False),
        ("heads.cls.prototypes", 1, True, True),
        ("heads.patch.gain", 1, True, True),
    ],
)
def test_each_parameter_gets_its_rate_and_decay(images, name, scale, decays, is_prototype):
    plan = make_plan(images, "model.depth=12", "head.patch_prototypes=8", "optimizer.freeze_prototypes=1")
    how = param_group(name, plan.first_network(), plan)
    assert (how.lr_scale, how.decays, how.held_for) == (pytest.approx(scale), decays, is_prototype)
