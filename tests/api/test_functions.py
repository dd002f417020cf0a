import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import dinocli
from dinocli.errors import UserError
from tests.helpers import ROOT, json_lines, picture, save


def test_pictures_and_arrays_embed_as_their_files_do(weights):
    exif = Image.Exif()
    exif[0x0112] = 6
    deep = np.array(picture(3).convert("L"), np.uint16) * 257
    paths = [
        save(picture(0), Path("a.png")),
        save(picture(1).convert("P"), Path("b.png")),
        save(picture(2), Path("c.jpg"), exif=exif),
        save(Image.fromarray(deep), Path("d.png")),
    ]
    wanted = dinocli.embed(paths, weights).embeddings
    found = dinocli.embed(map(Image.open, paths), weights)
    assert np.array_equal(found.embeddings, wanted) and found.paths == ["0", "1", "2", "3"]
    first = np.array(picture(0))
    for given in (first, [first], first[None], torch.from_numpy(first), picture(0), first / np.float32(255)):
        np.testing.assert_allclose(dinocli.embed(given, weights).embeddings, wanted[:1], atol=0.03)
    np.testing.assert_allclose(dinocli.embed(deep, weights).embeddings, wanted[3:], atol=0.03)


@pytest.mark.parametrize("given", [[np.zeros((8, 8, 3)), np.zeros((3, 20, 24))], [picture(0), "a.png"], []])
def test_an_item_that_is_no_image_is_refused_and_never_skipped(weights, given):
    with pytest.raises(UserError, match=r"24 bands|Item 1|No images"):
        dinocli.embed(given, weights)


def test_a_layer_is_transformers_hidden_state_after_the_final_norm(images, weights):
    result = dinocli.export(weights, "hf", "out")
    assert result["checked_with"] == "transformers"
    theirs, path = transformers.AutoModel.from_pretrained("out"), images / "red/00.png"
    inputs = transformers.AutoImageProcessor.from_pretrained("out")(Image.open(path), return_tensors="pt")
    with torch.no_grad():
        wanted = theirs.layernorm(theirs(**inputs, output_hidden_states=True).hidden_states[1])[:, 0]
    np.testing.assert_allclose(
        dinocli.embed(path, weights, layer=1, precision="fp32").embeddings, wanted, atol=0.02
    )
    with pytest.raises(UserError, match="blocks 1 to 2"):
        dinocli.embed(path, weights, layer=3)


def test_knn_eval_returns_what_the_command_prints(dino, images, weights):
    printed = json.loads(dino("knn-eval", images, "-m", weights, "-k", 3, "--layer", 1, "--json").stdout)
    assert dinocli.knn_eval(images, models=weights, k=3, layer=1) == printed


def test_a_stored_crop_that_drops_over_a_third_is_named(dino):
    weights = ROOT / "tests/formats/v1/run"
    save(picture(0, (80, 20)), Path("long.png"))
    save(picture(0, (20, 20)), Path("square.png"))
    assert "drops 81% of a typical image" in dino("embed", "long.png", "-m", weights).stderr
    for arguments in (["square.png"], ["long.png", "--fit", "pad"]):
        assert "drops" not in dino("embed", *arguments, "-m", weights).stderr


def test_the_other_functions_give_what_their_commands_print(dino, images, weights):
    same = "-m", weights, "--precision", "fp32"
    options = {"precision": "fp32"}
    assert (
        dinocli.select(images, 3, weights, **options)
        == dino("select", images, "-n", 3, *same).stdout.splitlines()
    )
    assert dinocli.linear_eval(images, models=weights, **options) == json.loads(
        dino("linear-eval", images, *same, "--json").stdout
    )
    scores = dinocli.anomalies(images / "red", images / "blue", weights, size=16, **options)["scores"]
    assert scores == json_lines(
        dino("anomalies", images / "red", "--normal", images / "blue", "--size", 16, *same).stdout
    )
    dinocli.embed(images, weights, out="e.npz", **options)
    assert list(dinocli.neighbors("e.npz", k=2)) == json_lines(dino("neighbors", "e.npz", "-k", 2).stdout)
    assert not list(dinocli.neighbors("e.npz", duplicates=True))


def test_info_and_recipes_give_what_their_commands_print(dino, weights):
    assert json.loads(json.dumps(dinocli.info(weights))) == json.loads(dino("info", weights, "--json").stdout)
    assert dinocli.recipes("refine", full=True) == dino("recipes", "refine", "--full").stdout
    assert [*dinocli.recipes()] == re.findall(r"^\S+", dino("recipes").stdout, re.MULTILINE) != []
