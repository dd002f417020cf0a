import json
import shutil
import signal
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import tifffile
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import dinocli
from dinocli.data.decode.decoding import BadFiles
from dinocli.data.finding import find_images
from dinocli.data.preprocessing import Preprocessing
from dinocli.errors import UserError
from dinocli.hardware import Hardware
from dinocli.options import DecodeOptions
from dinocli.training.examples import rounds_to_use_all, rows_of_round
from dinocli.training.learner import Learner
from dinocli.training.listeners import Listener, read_metrics
from dinocli.training.methods.bank import nearest_rotation
from dinocli.training.methods.readout import READOUTS
from dinocli.training.passes import ImagePasses
from dinocli.training.planner import Inputs, fresh_planner
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from dinocli.training.sizes import Survey
from dinocli.training.verdict import Progress
from dinocli.weights.model import cut_down
from dinocli.weights.native import checkpoints_in, save_weights
from tests import plain
from tests.helpers import assert_all_close, gradients_of, make_plan, picture, random_model, run_dino, save
from tests.support.crops import crops_of
from tests.support.runs import Crash, outcome

SETTINGS = [
    "train={steps: 12, batch_size: 8, threads: 1, precision: fp32, checkpoint_every: 4}",
    "refine={rounds: 2, keep: 0.3}",
    "crops.global.size=8",
    "optimizer.lr=1e-3",
]
UNSHRUNK = "crops.global.size=12"  # the run then keeps the very pixels that `embed` reads


def start(images, weights, folder="run", *more, labels=True):
    sources = {
        "data.train": str(images),
        "data.eval": str(images) if labels else None,
        "model.init": str(weights),
    }
    return Run(load_recipe("refine", [*SETTINGS, *more], sources), Path(folder), "cpu", DecodeOptions(0))


def prepared(images, weights, *more, device="cpu"):
    plan = make_plan(images, *SETTINGS, f"model.init={weights}", *more, recipe="refine", device=device)
    learner = Learner(plan)
    learner.teacher.prepare(ImagePasses(learner, BadFiles(36, plan.decoding), lambda *_: None))
    return learner, next(plan.training_batches())


@pytest.fixture(scope="module")
def unbroken(images, weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refined")
    return start(images, weights, folder).train(), folder


@pytest.mark.parametrize("name", READOUTS)
@given(seed=st.integers(0, 2**31))
def test_the_readout_solves_the_generalised_eigenproblem(name, seed):
    rng = np.random.default_rng(seed)
    features = (rng.normal(size=(60, 1, 10)) * np.arange(10) + rng.normal(size=(60, 2, 10))) @ rng.normal(
        size=(10, 10)
    )
    standard = (features - features.mean((0, 1))) / features.std((0, 1))
    means = standard.mean(1)
    differences = standard[:, 0] - standard[:, 1]
    within = differences.T @ differences / 60
    within += 0.3 * np.trace(within) / 10 * np.eye(10)
    variances, axes = scipy.linalg.eigh(means.T @ means, within)
    axes = axes / np.sqrt(variances) if name == "rich" else axes
    theirs = F.normalize(torch.from_numpy(means @ axes[:, -3:]), dim=1)
    ours = READOUTS[name].solve(torch.tensor(features, dtype=torch.float32), 10, 3, 0.3).double()
    torch.testing.assert_close(ours @ ours.T, theirs @ theirs.T, atol=0.02, rtol=0)


def test_the_readout_finds_a_faint_difference_that_views_agree_on():
    torch.manual_seed(0)
    classes, features = torch.arange(200) % 2 * 2.0 - 1, 5 * torch.randn(200, 2, 20)
    features[..., 0] = features[..., 1] + 0.5 * classes[:, None]  # only their difference shows the class
    assert (READOUTS["rich"].solve(features, 20, 1, 0.001)[:, 0] * classes).mean().abs() == 1


def test_the_rotation_is_scipys():
    features, bank = torch.randn(2, 30, 6, generator=torch.Generator().manual_seed(0))
    theirs = scipy.linalg.orthogonal_procrustes(features, bank)[0]
    np.testing.assert_allclose(nearest_rotation(features, bank), theirs, atol=1e-4)


def test_the_layers_read_are_those_of_the_model_cut_short():
    backbone, pixels = random_model(depth=6, registers=1).backbone, torch.randn(3, 3, 16, 16)
    with torch.no_grad():
        ours = READOUTS["rich"].read(backbone, pixels, Hardware(torch.device("cpu"), "fp32"))
        along = scipy.stats.norm.pdf([-0.75, -0.25, 0.25, 0.75], scale=0.35)
        weights = torch.tensor(np.outer(along, along).ravel() / along.sum() ** 2, dtype=torch.float32)
        expected = []
        for depth in (6, 5, 3, 2):
            del backbone.blocks[depth:]
            cls, patches = plain.tokens(backbone, pixels)
            expected[:0] = [weights @ patches, patches.amax(1), patches.amin(1), patches.mean(1), cls]
    torch.testing.assert_close(ours, torch.cat(expected, dim=1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_step_equals_the_plain_loss(images, weights, device):
    learner, batch = prepared(images, weights, "train.micro_batch_size=3", "refine.anchor=2", device=device)
    bank = learner.teacher
    torch.testing.assert_close(bank.vectors.norm(dim=1).cpu(), torch.ones(36))
    frozen, twin = (learner.plan.first_network().to(device) for _ in range(2))
    for network in (learner.student, twin):  # so that the patches have moved
        network.backbone.norm.bias.detach().add_(torch.linspace(-1, 1, 32, device=device))
    pixels = crops_of(batch, "student", learner.plan.preprocessing)
    cls, patches = plain.tokens(twin.backbone, pixels)
    student = F.normalize(cls - cls.mean(0), dim=1) @ bank.rotation
    target = (bank.vectors[batch.ids] @ bank.vectors.T / 0.1).softmax(1)
    kept = F.cosine_similarity(patches, plain.tokens(frozen.backbone, pixels)[1].detach(), dim=2).mean()
    ours, theirs = (next(each.backbone.forward_intermediates(pixels, [1])).patches for each in (twin, frozen))
    mean = (theirs := theirs.detach()).mean(1, keepdim=True)
    kept_middle = F.cosine_similarity(ours - mean, theirs - mean, dim=2).mean()
    loss = plain.cross_entropy(target, student @ bank.vectors.T, 0.1).mean() + 2 * (2 - kept - kept_middle)
    loss.backward()
    torch.testing.assert_close(learner.gradients(batch).total, loss, atol=1e-3, rtol=1e-3)
    assert_all_close(gradients_of(learner.student), gradients_of(twin), 2e-4, 1e-3)


def test_the_anchor_keeps_the_patches_and_the_table_stays_whole(images):
    model, pixels, drift = random_model(depth=3, grid=6), torch.randn(4, 3, 16, 16), []
    save_weights(model, Path("m.safetensors"))
    for anchor in (30, 0):
        more = "crops.global.size=auto", f"refine={{small_size: 8, anchor: {anchor}, centre_on: null}}"
        start(
            images,
            "m.safetensors",
            str(anchor),
            *more,
            "train={steps: 40, checkpoint_every: 40}",
            labels=False,
        ).train()
        refined = dinocli.load_model(str(anchor))
        assert refined.size == 16 and torch.equal(refined.vit.pos_embed, model.vit.pos_embed)
        drift.append(1 - F.cosine_similarity(refined(pixels).patches, model(pixels).patches, dim=2).mean())
    assert drift[0] < drift[1] / 2


@pytest.mark.parametrize("workers", [0, 2])
def test_one_step_in_so_many_is_at_the_full_size(images, weights, workers):
    def first_crops(*more):
        settings = f"model.init={weights}", "train={steps: 6, batch_size: 8}", *more
        with closing(
            make_plan(images, *settings, recipe="refine", workers=workers).training_batches()
        ) as each:
            return [crops_of(batch, "student") for batch in islice(each, 4)]

    mixed, small = (
        first_crops("refine={small_size: 12, full_size_every: 3}"),
        first_crops("crops.global.size=12"),
    )
    assert [crops.shape[2] for crops in mixed] == [12, 12, 16, 12]
    assert all(torch.equal(mixed[step], small[step]) for step in (0, 1, 3))


@pytest.mark.parametrize(("side", "message"), [(20, "above crops.global.size"), (10, "does not divide")])
def test_a_small_size_that_does_not_fit_is_refused(images, weights, side, message):
    with pytest.raises(UserError, match=message):
        make_plan(images, f"model.init={weights}", f"refine.small_size={side}", recipe="refine")


def test_half_of_the_crops_show_a_long_image_whole_and_upright(weights):
    for index in range(16):
        save(picture(index, (64, 16)), Path(f"d/{index}.png"))
    plain_crops = "crops={aspect: [1, 1], quarter_turns: true, jitter: {probability: 0}}"
    settings = f"model.init={weights}", "train={steps: 1, batch_size: 16}", "refine.student_scale=[1, 1]"
    plan = make_plan("d", *settings, plain_crops, recipe="refine")
    batch = next(plan.training_batches())
    crops = 255 * crops_of(batch, "student").permute(0, 2, 3, 1).numpy()
    whole = [
        Image.open(plan.images.path(row)).resize((16, 16), Image.Resampling.BICUBIC) for row in batch.ids
    ]
    assert (np.abs(crops - np.stack(whole)).max((1, 2, 3)) < 3).sum() == 8


def test_each_row_of_the_bank_belongs_to_its_image(images, weights):
    gentle = "crops={jitter: {probability: 0}, greyscale: 0}", "refine.directions=2"
    learner, _ = prepared(images, weights, *gentle, "refine.keep=0")
    cosines = (learner.teacher.vectors @ learner.teacher.vectors.T).fill_diagonal_(-1)
    colours = learner.plan.images.labels.codes
    assert (colours[cosines.argmax(1)] == colours).mean() > 0.9


def test_a_run_learns_its_targets_and_leaves_two_weight_files(images, weights):
    losses = []
    for folder, more in (("run", "train.keep_every=25"), ("still", "optimizer.lr=0")):
        start(
            images, weights, folder, "train={steps: 60, checkpoint_every: 60}", "refine.rounds=1", more
        ).train()
        losses.append(
            [row["loss"] for row in read_metrics(Path(folder, "metrics.jsonl")) if "loss" in row][-30:]
        )
    changes = np.subtract(*losses)  # on the same batches
    assert changes.mean() < -2 * changes.std() / len(changes) ** 0.5
    assert not checkpoints_in(Path("run/checkpoints"))
    assert [dinocli.load_model(path).step for path in sorted(Path("run/snapshots").iterdir())] == [25, 50]


class StopInLook(Listener):
    def __init__(self, step):
        self.wanted, self.step = step, 0

    def stepped(self, row, seconds_left):
        self.step = row["step"]

    def preparing(self, done, total):
        if self.step == self.wanted:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("stop", [StopInLook(0), Crash(2), StopInLook(6), Crash(7), Crash(9)])
def test_a_stop_in_any_phase_resumes_to_the_same_bits(images, weights, unbroken, stop):
    with pytest.raises((Crash, KeyboardInterrupt)):
        start(images, weights).train([stop])
    summary = start(images, weights).train()
    assert outcome("run") == outcome(unbroken[1]) and summary["versus_start"] == unbroken[0]["versus_start"]


def test_the_stored_recipe_repeats_the_run(unbroken):
    text = (unbroken[1] / "recipe.yaml").read_text()
    assert ": auto" not in text and "teacher" not in text
    Run(load_recipe(str(unbroken[1] / "recipe.yaml")), Path("again")).train()
    assert outcome("again") == outcome(unbroken[1])


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_equal_one(unbroken, parallel):
    result = run_dino(
        "train", unbroken[1] / "recipe.yaml", "-o", "two", "--ranks", 2, "--set", f"train.parallel={parallel}"
    )
    assert result.returncode == 0, result.stderr
    losses = (
        [row.get("loss", 0) for row in read_metrics(run / "metrics.jsonl")]
        for run in (Path("two"), unbroken[1])
    )
    assert next(losses) == pytest.approx(next(losses), rel=2e-3)


def test_the_verdict_agrees_with_the_evaluation_commands(dino, images, weights, unbroken):
    summary, folder = unbroken
    versus, models = summary["versus_start"], ("-m", weights, "-m", folder / "last.safetensors")
    for command, ours in (("linear-eval", versus["linear"]), ("knn-eval", versus["knn"])):
        scored = json.loads(dino(command, images, *models, "--precision", "fp32", "--json").stdout)["models"]
        assert [each["results"][0]["top1"] for each in scored] == [ours["before"], ours["after"]]
    for moment, each in zip(("before", "after"), scored, strict=True):
        assert {name: change[moment] for name, change in summary["classes"].items()} == each["per_class"]
    assert (versus["start_size"], versus["size"], summary["largest_class"]) == (16, 8, pytest.approx(100 / 3))
    text = dino("train", folder / "recipe.yaml", "-o", folder).stdout
    assert "times cheaper" in text and "will use best.safetensors" in text and "linear probe" in text
    page = dino("report", folder) and (folder / "report.html").read_text(encoding="utf-8")
    assert "<td>green</td>" in page and "Learning rate" in page and "Weight decay" not in page


@pytest.mark.parametrize(
    ("seen", "size", "keep", "turns"),
    [(Survey(0, False), 32, 0.3, True), (Survey(0.8, True), 64, 0.8, False)],
)
def test_auto_follows_what_the_start_makes_of_the_images(images, monkeypatch, seen, size, keep, turns):
    save_weights(random_model(depth=6, grid=16, preprocessing=Preprocessing(64)), Path("m.safetensors"))
    monkeypatch.setattr("dinocli.training.planner.survey", lambda *_: seen)
    recipe = make_plan(images, "model.init=m.safetensors", "train.steps=100", recipe="refine").recipe
    assert (recipe.refine.small_size, recipe.refine.keep, recipe.crops.quarter_turns) == (size, keep, turns)
    assert (recipe.crops.global_.size, recipe.model.frozen_blocks) == (64, 3)
    assert recipe.optimizer.lr.peak == pytest.approx(2e-4 * (1 - keep) / 0.7, rel=1e-3)


def lit_from_one_side(always_above):
    for index in range(64):
        pixels = np.array(picture(index, (24, 24))) * np.linspace(1, 0.1, 24)[:, None, None]
        turned = np.rot90(pixels, 0 if always_above else index)
        save(Image.fromarray(turned.astype(np.uint8)), Path(f"d/{index}.png"))
    return "d"


@pytest.mark.parametrize("has_an_up", [False, True])
def test_images_with_an_up_are_not_turned(weights, has_an_up):
    plan = make_plan(lit_from_one_side(has_an_up), f"model.init={weights}", "train.steps=9", recipe="refine")
    assert plan.recipe.crops.quarter_turns != has_an_up


def test_a_centred_model_does_not_take_its_images_for_photos():
    images, model = lit_from_one_side(True), random_model(grid=16, preprocessing=Preprocessing(64))
    mean = dinocli.embed(images, model, precision="fp32").embeddings.mean(0)
    model.backbone.offset.detach().sub_(torch.from_numpy(mean))
    save_weights(model, Path("m.safetensors"))
    again = make_plan(images, "model.init=m.safetensors", "train.steps=9", recipe="refine").recipe
    assert (again.refine.small_size, again.refine.keep, again.crops.quarter_turns) == (32, 0.3, False)
    student = make_plan(images, "distill.teacher=m.safetensors", "train.steps=9", recipe="distill")
    assert student.preprocessing.size == 24


def test_a_best_from_the_middle_of_a_run_is_centred_too(images, weights, monkeypatch):
    def peaks_at_step_6(progress, *arguments):
        record(progress, *arguments)
        return progress.step in (0, 6)

    record = Progress.record
    monkeypatch.setattr(Progress, "record", peaks_at_step_6)
    start(images, weights, "run", "train.eval_every=6", UNSHRUNK).train()
    assert dinocli.load_model("run/best.safetensors").step == 6
    assert (
        np.abs(dinocli.embed(images, "run/best.safetensors", precision="fp32").embeddings.mean(0)).max()
        < 1e-4
    )


def test_the_result_is_centred_and_otherwise_the_same(images, weights):
    found = []
    for count in ("256", "null"):
        start(images, weights, count, f"refine.centre_on={count}", UNSHRUNK, labels=False).train()
        found.append(dinocli.embed(images, count, precision="fp32").embeddings)
    assert np.abs(found[1].mean(0)).max() > 0.5
    np.testing.assert_allclose(found[0], found[1] - found[1].mean(0), atol=1e-4)


@pytest.mark.parametrize(("more", "used"), [([], 10**6), (["refine.rounds=3"], 3 * 4096)])
def test_a_long_run_uses_a_million_images_through_a_small_bank(images, weights, more, used):
    few = find_images([str(images)])
    inputs = Inputs(Hardware(torch.device("cpu"), "fp32"), DecodeOptions(0), few.take(np.arange(10**6) % 36))
    recipe = load_recipe("refine", [f"model.init={weights}", "train.steps=2e5", *more])
    plan = fresh_planner(recipe, inputs).plan()
    assert len(plan.used_images) == used <= plan.method.bank.rounds * 4096
    assert len(plan.decoded.images) == len(Learner(plan).teacher.vectors) == 4096


@given(st.integers(8, 200), st.integers(0, 200), st.integers(8, 200))
def test_every_image_has_a_turn_within_the_rounds_that_are_planned(others, examples, count):
    classes = np.concatenate([np.full(others, -1), np.arange(examples) % 3])
    count = min(count, len(classes))
    rounds = rounds_to_use_all(len(classes), examples, count)
    drawn = [rows_of_round(classes, count, number) for number in range(rounds)]
    assert all(len(set(rows)) == count for rows in drawn)
    assert len(set(np.concatenate(drawn))) == len(classes) > len({row for rows in drawn[:-1] for row in rows})


IN_TURNS = "refine={bank_size: 12, rounds: 3}"


def test_each_round_trains_on_its_own_images_with_their_own_targets(images, weights, monkeypatch):
    def watched(learner, batch, **more):
        shown = learner.plan.decoded.images
        trained_on.update(map(shown.path, batch.ids))
        if batch.step == 8:
            last_round.extend([list(shown.paths()), learner.teacher.vectors[:, -32:].clone()])
        return start_step(learner, batch, **more)

    start_step = Learner.start_step
    trained_on = set()
    last_round = []
    monkeypatch.setattr(Learner, "start_step", watched)
    start(images, weights, "run", IN_TURNS, "crops.global.size=16", labels=False).train()
    assert len(trained_on) == 36
    paths, kept = last_round
    starting = torch.from_numpy(dinocli.embed(paths, weights, precision="fp32").embeddings)
    torch.testing.assert_close(kept, 0.3**0.5 * F.normalize(starting - starting.mean(0)), atol=0.02, rtol=0)


@pytest.mark.parametrize("stop", [StopInLook(8), Crash(7)])
def test_a_run_whose_images_take_turns_resumes_to_the_same_bits(images, weights, stop):
    settings = IN_TURNS, "refine.anchor=0", "train.checkpoint_every=3"
    start(images, weights, "unbroken", *settings).train()
    with pytest.raises((Crash, KeyboardInterrupt)):
        start(images, weights, "run", *settings).train([stop])
    start(images, weights, "run", *settings).train()
    assert outcome("run") == outcome("unbroken")


def test_more_images_than_the_rounds_can_take_are_refused(images, weights):
    with pytest.raises(UserError, match="36 images take 3 rounds of 12"):
        start(images, weights, "run", "refine={images: 36, bank_size: 12}").train()


def test_bad_files_and_new_bands_train(images, weights, caplog):
    shutil.copytree(images, "d")
    Path("d/red/03.png").write_bytes(b"")
    assert (
        start("d", weights, labels=False).train()["skipped_files"] == 1 and caplog.text.count("03.png") == 1
    )
    for index in range(12):
        planes = np.concatenate([picture(index), picture(99 + index)], axis=2).transpose(2, 0, 1)
        Path("bands").mkdir(exist_ok=True)
        tifffile.imwrite(f"bands/{index}.tif", planes, imagej=True)
    start("bands", weights, "six", "data={channels: 6, rgb_bands: [1, 2, 3]}", labels=False).train()
    assert dinocli.load_model("six").backbone.patch_embed.proj.weight[:, 3:].abs().min() > 0


@pytest.mark.parametrize(
    ("count", "same", "message"),
    [(20, True, "all look the same"), (1, False, "only one image"), (5, False, "takes 8 to")],
)
def test_images_that_cannot_teach_are_refused(weights, count, same, message):
    for index in range(count):
        save(picture(0 if same else index), Path(f"d/{index}.png"))
    with pytest.raises(UserError, match=message):
        start("d", weights, labels=False).train()
    assert not Path("run").exists()


@pytest.mark.hub
def test_refine_raises_the_score_of_the_released_model(released):
    released("facebook/dinov2-small")
    digits = load_digits()
    for number, (values, label) in enumerate(zip(digits.images[:200], digits.target, strict=False)):
        save(Image.fromarray((values * 15).astype(np.uint8)), Path(f"d/{label}/{number}.png"))
    model = cut_down(dinocli.load_model(), 384, 4, 6)  # its first four blocks
    model.preprocessing = replace(model.preprocessing, size=42)  # so that scoring the start is quick
    save_weights(model, Path("start.safetensors"))
    overrides = {"model.init": "start.safetensors", "crops.quarter_turns": False, "train.steps": 16}
    overrides |= {
        "crops.horizontal_flip": 0,
        "crops.global.scale": [0.7, 1],
        "refine.student_scale": [0.7, 1],
    }
    trained, only_centred = (
        dinocli.train("refine", "d", eval_data="d", out=name, overrides=overrides | more)["knn"]["last"]
        for name, more in (("a", {}), ("b", {"optimizer.lr": 0, "train.steps": 1}))
    )
    assert trained > only_centred + 5
