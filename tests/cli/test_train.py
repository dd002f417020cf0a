import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rich.console import Console

from dinocli.cli.train_display import Display
from dinocli.options import DecodeOptions
from dinocli.training.recipe.recipe_files import builtin_recipes, load_recipe
from dinocli.training.run import Run
from dinocli.weights.loading import load_model
from tests.helpers import TINY, json_lines


def test_a_run_leaves_its_files_and_reports_its_scores(dino, split_images):
    result = dino(
        "train",
        TINY,
        "--data",
        split_images,
        "--eval-data",
        split_images,
        "--set",
        "train.eval_every=2",
        "--json",
    )
    summary, run = json.loads(result.stdout), Path("runs/tiny")
    assert (summary["run"], summary["steps"], summary["resumed_from"], summary["ranks"]) == (
        str(run),
        6,
        0,
        1,
    )
    assert (
        summary["images_per_second"] > 0
        and "train split alone" in result.stderr
        and "Peak memory" in result.stderr
    )

    rows = json_lines((run / "metrics.jsonl").read_text())
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4, 5, 6]
    scores = {row["step"]: row["knn_top1"] for row in rows if "knn_top1" in row}
    assert list(scores) == [0, 2, 4, 6]
    assert summary["knn"] == {"start": scores[0], "best": max(scores.values()), "last": scores[6]}
    assert load_model(str(run)).step == max(scores, key=scores.get)
    scored = json.loads(
        dino("knn-eval", split_images, "-m", run / "last.safetensors", "--precision", "fp32", "--json").stdout
    )
    assert scored["models"][0]["results"][0]["top1"] == scores[6]
    assert (run / "checkpoints/step-00000006.safetensors").exists()


def test_the_stored_recipe_has_no_auto_and_repeats_the_run(dino, images):
    dino(
        "train",
        TINY,
        "--data",
        images,
        "--set",
        "train.epochs=2",
        "--set",
        "head.prototypes=auto",
        "--out",
        "a",
    )
    text = Path("a/recipe.yaml").read_text()
    assert ": auto" not in text and yaml.safe_load(text)["train"]["steps"] == 5 and "epochs" not in text
    dino("train", "a/recipe.yaml", "--out", "b")
    assert Path("a/last.safetensors").read_bytes() == Path("b/last.safetensors").read_bytes()
    assert not Path("a/best.safetensors").exists()


def test_the_next_commands_work_when_pasted(dino, images, monkeypatch):
    monkeypatch.setattr(
        "dinocli.cli.train_display._is_worth_using", lambda _: True
    )  # step 0 is flawless here
    result = dino("train", TINY, "--data", images, "--eval-data", images, "--out", "my [red] run's")
    commands = [shlex.split(line) for line in result.stderr.splitlines() if line.startswith("  dino ")]
    assert [words[1] for words in commands] == ["knn-eval", "embed", "export"]
    for words in commands:
        dino(*words[1:])
    assert Path("my [red] run's/hf/config.json").exists()


FROM_SCRATCH = [name for name in builtin_recipes() if not (load_recipe(name).model.init or name == "distill")]


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_dry_run_prints_the_plan_and_writes_nothing(dino, images, name):
    result = dino("train", name, "--data", images, "--dry-run")
    assert all(
        word in result.stdout
        for word in ("Images", "steps", "passes", "Parameters", "train.micro_batch_size=")
    )
    is_automatic = name in ("scratch", "demo")
    assert ("more than there are images. Using 36" in result.stderr) != is_automatic
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "rate", "parameters"),
    [("dinov2-vits14", 0.0005, 21_629_184), ("dino-vits16", 0.0005 / 16, 21_666_048)],
)
def test_the_plan_derives_its_values(dino, images, name, rate, parameters):
    plan = json.loads(
        dino("train", name, "--data", images, "--set", "train.batch_size=16", "--dry-run", "--json").stdout
    )
    assert (plan["steps"], plan["passes"], plan["parameters"]["backbone"]) == (225, 100, parameters)
    assert plan["derived"]["optimizer.lr.peak"] == rate
    assert plan["derived"]["crops.local.size"] == (98 if name.endswith("14") else 96)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "student.temperature=0"], "0.1 would do"),
        (["--set", "optimizer.lr.warmup=7"], "optimizer.lr.warmup is longer"),
        (["--set", "optimizer.head_warmup=100%"], "would never train"),
        (["--set", "head.prototypes=1e9"], "need at least"),
        (["--device", "tpu"], "no device tpu"),
        (["--data", "typo"], "typo"),
        (["--range", "5", "1"], "black first"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(dino, images, arguments, message):
    result = dino("train", TINY, "--data", images, *arguments, status=2)
    assert message in result.stderr and "Traceback" not in result.stderr and not result.stdout
    assert not list(Path().iterdir())


def test_labels_are_checked_before_training(dino, images):
    assert (
        "has no labels"
        in dino("train", TINY, "--data", images, "--eval-data", images / "red", status=2).stderr
    )
    assert "--data" in dino("train", TINY, status=2).stderr


def test_quiet_prints_only_the_result_and_debug_the_traceback(dino, images):
    assert dino("train", TINY, "--data", images, "--quiet", "--json").stderr == ""
    assert "Traceback" in dino("train", "nothing", "--debug", status=2).stderr


def test_the_panel_shows_the_whole_state(images):
    recipe = load_recipe(TINY, options={"data.train": str(images), "data.eval": str(images)})
    display, console = Display(Path("[bold]x")), Console(width=100, record=True)
    Run(recipe, Path("run"), decoding=DecodeOptions(0)).train([display])
    console.print(display.panel())
    text = console.export_text()
    for part in (
        "[bold]x",
        "6/6",
        "images/s",
        "waiting for data",
        "dino",
        "ibot",
        "koleo",
        "lr",
        "momentum",
        "ln K 4.16",
        "k-NN",
    ):
        assert part in text


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["--version"], ["train", "--help"], ["recipes"], ["train", "demo", "--set", "x=1"]],
)
def test_quick_answers_do_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dinocli", *arguments], capture_output=True, text=True
    )
    assert result.returncode == (2 if "--set" in arguments else 0)
    assert "typer" in result.stderr and "| torch" not in result.stderr and " torch." not in result.stderr


def test_a_short_demo_learns_and_gives_the_pixels_score(dino):
    result = dino("train", "demo", "--set", "train.steps=60", "--set", "eval.max_images=1000")
    assert "Better: training took" in result.stdout and "raw pixels: k-NN 7" in result.stdout
    assert "Warning" not in result.stderr


def test_a_short_demo_with_dinov2s_keys_learns(dino):
    settings = [
        "model.depth=1",
        "crops.local.count=0",
        "head={prototypes: 256, width: 128}",
        "teacher.momentum=0.9",
        "optimizer.lr=2e-3",
        "train={steps: 160, batch_size: 32, eval_every: 160}",
    ]
    result = dino("train", "demo-dinov2", *(word for text in settings for word in ("--set", text)), "--json")
    assert (
        json.loads(result.stdout)["verdict"]["last"]["result"] == "better" and "Warning" not in result.stderr
    )
