import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dinocli.errors import UserError
from dinocli.training.recipe.keys import all_keys, all_sections, flatten, key_table, to_yaml
from dinocli.training.recipe.recipe_files import builtin_recipes, load_recipe
from tests.helpers import ROOT


def load(text, *overrides):
    Path("r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe("r.yaml", overrides)


@pytest.mark.parametrize("name", builtin_recipes())
def test_a_built_in_recipe_survives_being_printed_and_saved(dino, name):
    recipe = load_recipe(name)
    assert recipe.description and name in dino("recipes").stdout
    for text in (to_yaml(recipe), dino("recipes", name).stdout, dino("recipes", name, "--full").stdout):
        assert flatten(load(text)) == flatten(recipe)


def test_extends_merges_key_by_key_and_paths_start_at_each_recipe():
    Path("base").mkdir()
    Path("base/b.yaml").write_text(
        "extends: dino-vits16\ndata: {train: 007, eval: ~/x}\ncrops: {global: {size: 96}}"
    )
    recipe = load("crops: {local: {count: 2}}\nextends: base/b.yaml", "teacher.temperature.end=0.06")
    assert (recipe.crops.global_.size, recipe.crops.global_.scale, recipe.crops.local.count) == (
        96,
        (0.4, 1),
        2,
    )
    assert (recipe.teacher.temperature.start, recipe.teacher.temperature.end) == (0.04, 0.06)
    assert (recipe.data.train, recipe.data.eval) == (
        (os.path.abspath("base/007"),),
        os.path.expanduser("~/x"),
    )
    assert load("extends: base/b.yaml", "data.train=here").data.train == (os.path.abspath("here"),)


def test_exponents_are_numbers_and_a_bare_rate_keeps_its_warm_up():
    recipe = load("optimizer: {lr: 1e-4}\ntrain: {steps: 1e3}", "loss.koleo=5E-2")
    assert (recipe.optimizer.lr.peak, recipe.optimizer.lr.warmup, recipe.train.steps, recipe.loss.koleo) == (
        1e-4,
        "10%",
        1000,
        0.05,
    )


def test_the_last_length_set_wins():
    train = load("train: {steps: 5, epochs: 2}").train
    assert (train.epochs, train.steps, train.minutes) == (2, None, None)
    train = load("train: {epochs: 2}", "train.steps=9", "train.minutes=3").train
    assert (train.epochs, train.steps, train.minutes) == (None, None, 3)


def test_a_recipe_as_windows_saves_it():
    assert load("\ufefftrain:\r\n  seed: 3\r\nmodel:\r\n").train.seed == 3


BOMB = "description: &a [x, x]\ndata:\n  train: &b [*a, *a]\n  eval: [*b, *b]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  seed: 1\n  batchsize: 3",
            r"r.yaml, line 3: there is no key train.batchsize. Did you mean train.batch_size\?",
        ),
        ("lr: 0.1", r"Did you mean optimizer.lr\?"),
        (
            "teacher:\n  temperature: 0",
            r"line 2: teacher.temperature.start is 0, but it takes a number above 0. 0.04 would do",
        ),
        ("teacher: {temperature: 0.2}", r"above student.temperature 0.1.*0.04 would do"),
        ("crops:\n  global:\n    size: 100", r"line 3: crops.global.size is 100, .* 98 or 112 would do"),
        ("model: {width: 100}", "5 would do"),
        ("model: {frozen_blocks: 12}", "none of the 12 blocks"),
        ("model: {arch: huge}", "tiny, small, base, large, giant, or timm"),
        ("train: {batch_size: true}", "takes a whole number"),
        ("loss: {koleo: .nan}", "takes a number from 0"),
        ("crops: {global: {scale: [0.9, 0.2]}}", r"takes \[low, high\]"),
        ("optimizer: {lr: {warmup: 120%}}", "share of the run"),
        ("loss: {dino: 0, ibot: 0}", "nothing to learn"),
        ("train: {epochs: null}", "no length"),
        ("train: 5", "is a section"),
        ("train: {seed: 1}\ntrain: {steps: 2}", "line 2: train is written twice"),
        ("train:\n\tseed: 1", "line 2.*not tabs"),
        ('data: {train: "C:\\data"}', "single quotes"),
        ("extends:\xa0demo\ntrain: {seed: 1}", "no-break space"),
        ("train: {seed: '1'}", "in quotes, remove them"),
        ("# nothing", "is empty"),
        ("- 1", "not a recipe"),
        ("extends: r.yaml", "in a loop"),
        ("extends: dinov2-vits", "line 1: .*Did you mean dinov2-vits14"),
        ("train: {seed: !!python/object/apply:os.getpid []}", "takes a whole number"),
        (BOMB, "nothing nested"),
        pytest.param("[" * 5000, "not valid YAML", id="deep"),
        pytest.param("#" * 300_000, "too large", id="huge"),
        ("é: 1".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_a_remedy(text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_a_mistake_in_set_names_the_option():
    with pytest.raises(UserError, match=r"--set train.step=3: .*Did you mean train.steps"):
        load_recipe("demo", ["train.step=3"])
    with pytest.raises(UserError, match="KEY=VALUE"):
        load_recipe("demo", ["train.steps"])


ODD_VALUES = [
    "auto",
    "null",
    "0",
    "-1",
    "1e999",
    ".nan",
    "true",
    "[]",
    "[0, 0]",
    "{a: 1}",
    "nan%",
    "2024-13-45",
    "0x",
    "*a",
    "=",
    "<<",
    "9" * 5000,
]


@settings(max_examples=300)
@given(
    st.sampled_from([*all_keys(), *sorted(all_sections())]) | st.text(),
    st.sampled_from(ODD_VALUES) | st.text(),
)
def test_any_override_gives_a_recipe_that_can_be_saved_or_a_message(key, value):
    recipe = None
    with contextlib.suppress(UserError):
        recipe = load_recipe("demo", [f"{key}={value}"])
    assert recipe is None or flatten(load(to_yaml(recipe))) == flatten(recipe)


def test_the_documented_keys_are_the_schemas():
    assert key_table() in (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8"), (
        "run: python docs/update_key_table.py"
    )
