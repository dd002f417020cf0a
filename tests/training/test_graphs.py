"""The step as a graph. Without a card, a trace stands in for the capture: both freeze every Python number."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import dinocli
from dinocli.data.decode.decoding import BadFiles
from dinocli.training import graphs
from dinocli.training.folder import RunFolder
from dinocli.training.graphs import Figures
from dinocli.training.learner import Learner
from dinocli.training.loop import Loop
from dinocli.training.optimizer import Optimizer
from dinocli.training.passes import ImagePasses
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.verdict import Progress
from tests.helpers import ROOT, TINY, assert_all_close, make_plan

STEPS = "train={steps: 30, batch_size: 12, precision: fp32, threads: 1}"
# Each has schedules that move at every step.
CASES = {
    "dinov2": (
        TINY,
        "train={batch_size: 20, micro_batch_size: 8}",
        "optimizer.freeze_prototypes=6",
        "model.depth=2",
    ),
    "dinov2 in fp16": (TINY, "train.precision=fp16", "model.depth=2", "crops.local.count=0"),
    "dinov2 with sinkhorn": (
        TINY,
        "teacher.balance=sinkhorn",
        "optimizer={head_warmup: 5, clip_by: tensor}",
        "head.patch_prototypes=24",
        "model.depth=2",
    ),
    "refine": (
        "refine",
        "model.init={weights}",
        "refine={{small_size: 8, full_size_every: 3}}",
        "crops.rotation=45",
    ),
    "refine with examples": ("refine", "model.init={weights}", "train.micro_batch_size=5"),
    "distill": ("distill", "distill.teacher={weights}", "optimizer.weight_decay.end=0.4"),
    "scratch": ("scratch", "model={{width: 32, depth: 2}}", "optimizer.weight_decay.end=0.4"),
}


class Tracer:
    """Has the interface of `CudaRecorder`."""

    traces = 0

    def __init__(self, device):
        pass

    def __call__(self, work):
        names = []

        def values():
            figures = work()
            names.extend(figures.names)
            return figures.values

        traced = make_fx(values)()
        # A capture would refuse a tensor that is made from the host's numbers.
        assert not any("lift_fresh" in str(node.target) for node in traced.graph.nodes)
        Tracer.traces += 1
        return torch.no_grad()(lambda: Figures(tuple(names), traced()))


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(graphs, "CudaRecorder", Tracer)
    monkeypatch.setattr(Tracer, "traces", 0)


def plan_for(case, images, weights, device="cpu"):
    recipe, *settings = CASES[case]
    if recipe != TINY:
        settings = [each.format(weights=weights) for each in settings]
    if "examples" in case:
        settings += [f"data.examples={images}"]
    return make_plan(images, STEPS, *settings, recipe=recipe, device=device)


def run(plan, steps, **execution):
    """Each step's figures, and the learner."""
    learner = Learner(replace(plan, execution=replace(plan.execution, **execution)))
    learner.teacher.prepare(ImagePasses(learner, BadFiles(36, plan.decoding), lambda *_: None))
    learner.optimizer.loss_scale.load_state_dict({"scale": 2.0**20})  # which overflows at first
    batches = plan.training_batches()
    return [learner.step(next(batches), with_health=True) for _ in range(steps)], learner


@pytest.mark.parametrize("case", CASES)
def test_a_step_that_is_traced_once_replays_as_the_plain_steps(images, weights, traced, monkeypatch, case):
    plan = plan_for(case, images, weights)
    figures, learner = run(plan, 18, graphed=True)
    assert learner.execution.graphed
    assert Tracer.traces == len({plan.kind_of(step) for step in range(18)})
    monkeypatch.setattr(graphs, "PLAIN_STEPS", 18)
    plain_figures, plain = run(plan, 18, graphed=True)
    torch.testing.assert_close(figures, plain_figures, rtol=1e-5, atol=1e-6, equal_nan=True)
    assert figures[-1]["finite"]
    assert_all_close(learner.state(), plain.state(), 1e-6, 1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if "fp16" not in case])
def test_padding_and_cached_gradients_change_nothing(images, weights, traced, case):
    plan = plan_for(case, images, weights)
    fixed = run(plan, 2, graphed=True, caches_gradients=True, micro_batch=3)[0]
    torch.testing.assert_close(fixed, run(plan, 2)[0], rtol=1e-3, atol=1e-5)


def test_streamed_images_reach_the_graph(images, weights, traced, monkeypatch):
    kept = run(plan_for("scratch", images, weights), 6, graphed=True)[0]
    monkeypatch.setattr("dinocli.data.decoded.room_on", lambda _: 0)
    streamed, learner = run(plan_for("scratch", images, weights), 6, graphed=True)
    assert streamed == kept and learner.execution.graphed


def frozen_rates(monkeypatch):
    real = Optimizer.step

    def step(optimizer, rates, loss):
        with torch.utils._python_dispatch._disable_current_modes():
            copied = type(rates)(*(each.clone() for each in rates))
        return real(optimizer, copied, loss)

    monkeypatch.setattr(Optimizer, "step", step)
    return "A replay gave"


def failing_capture(monkeypatch):
    def capture(tracer, work):
        work()
        raise RuntimeError("operation not permitted when stream is capturing\nand much more")

    monkeypatch.setattr(Tracer, "__call__", capture)
    return "stream is capturing)"


@pytest.mark.parametrize("fault", [frozen_rates, failing_capture])
def test_a_graph_that_fails_or_differs_leaves_a_plain_run_and_one_line(
    images, traced, monkeypatch, caplog, fault
):
    plan = make_plan(images, STEPS, "optimizer.lr.warmup=10", recipe="scratch")
    words = fault(monkeypatch)
    figures, learner = run(plan, 6, graphed=True)
    assert not learner.execution.graphed
    assert caplog.text.count("goes on without one") == 1 and words in caplog.text
    torch.testing.assert_close(figures, run(plan, 6)[0], rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_graph_is_the_default_and_trains_as_plain_steps_do(images, weights, case, compiled):
    plan = plan_for(case, images, weights, "cuda")
    figures, learner = run(plan, 12, compiled=compiled)
    assert learner.execution.graphed and learner.execution.compiled == compiled
    losses = ([each["loss"] for each in rows] for rows in (figures, run(plan, 12, graphed=False)[0]))
    torch.testing.assert_close(*losses, rtol=2e-2, atol=1e-3)


class Reads(TorchFunctionMode):
    """Notes the steps in which a number leaves the device. The inputs are filled on the host, by `numpy`."""

    NAMES = ("item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique")

    def __init__(self):
        super().__init__()
        self.step = 1
        self.steps = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.NAMES:
            self.steps.add(self.step)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", ["dinov2", "refine", "distill", "scratch"])
def test_the_loop_reads_nothing_on_a_step_that_is_not_logged(images, weights, monkeypatch, traced, case):
    monkeypatch.setattr(graphs, "PLAIN_STEPS", 30)
    plan = plan_for(case, images, weights)
    plan = replace(
        plan,
        execution=replace(plan.execution, graphed=True),
        cadence=replace(plan.cadence, log=10, checkpoint=30, evaluate=30),
    )
    if case == "refine":
        plan = replace(plan, method=replace(plan.method, bank=replace(plan.method.bank, rounds=1)))
    reads = Reads()
    progress = Progress()
    real = Learner.start_step

    def start_step(learner, batch, **options):
        reads.step = batch.step + 1
        return real(learner, batch, **options)

    monkeypatch.setattr(Learner, "start_step", start_step)
    with reads:
        Loop(Learner(plan), progress, RunFolder(Path("run")), [], 0).run()
    assert reads.steps == {1, 10, 20, 30} and progress.backbone_steps == 30


def test_a_stored_run_that_asked_for_cuda_graphs_still_resumes(dino):
    shutil.copytree(ROOT / "tests/formats/v2/refine", ".", dirs_exist_ok=True)
    for path in (Path("run/recipe.yaml"), Path("run/dino-run.json")):
        path.write_text(
            path.read_text()
            .replace('graphs": false', 'graphs": true')
            .replace("graphs: false", "graphs: true")
        )
    assert json.loads(Path("run/dino-run.json").read_text())["resolved"]["train.cuda_graphs"]
    assert "train.cuda_graphs" not in load_recipe("run/recipe.yaml").given
    assert dinocli.train("run/recipe.yaml", out="run", device="cpu")["resumed_from"] == 2
    assert (
        "no key train.cuda_graphs" in dino("train", TINY, "--set", "train.cuda_graphs=false", status=2).stderr
    )
