import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import dinocli
from dinocli.errors import UserError
from tests.helpers import TINY, picture

FIVE = {"data.channels": 5, "data.range": "auto"}


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    """Two classes that differ only in band 5, which is dim: its stripes run across or down."""
    folder, rng = tmp_path_factory.mktemp("tiles"), np.random.default_rng(0)
    for index in range(160):
        stripes = np.tile(np.sin(np.arange(20) * 1.2 + rng.uniform(0, 7)), (20, 1))
        bands = [
            *rng.uniform(0, 50_000, (4, 20, 20)),
            60 + 40 * (stripes.T if index % 2 else stripes),
        ]
        (folder / str(index % 2)).mkdir(exist_ok=True)
        tifffile.imwrite(folder / f"{index % 2}/{index}.tif", np.array(bands, np.uint16), imagej=True)
    return folder


def test_a_difference_in_one_band_is_learned_and_is_chance_without_it(tiles):
    settings = {
        "model": {"depth": 1, "drop_path": 0},
        "teacher": {"balance": "sinkhorn", "momentum": 0.8, "temperature": 0.02},
        "crops": {"local": {"count": 0}, "jitter": {"probability": 0}},
        "loss": {"ibot": 0, "koleo": 0},
        "data.fit": "crop",  # shrunk whole, the stripes would show to untrained weights too
        "optimizer.lr": 3e-3,
        "train": {"steps": 60, "batch_size": 32, "eval_every": 60},
    }
    with_it, without = (
        dinocli.train(TINY, tiles, eval_data=tiles, out=name, overrides=FIVE | settings | more)["knn"]
        for name, more in (("a", {}), ("b", {"data.bands": [1, 2, 3, 4], "train.steps": 20}))
    )
    assert with_it["last"] > max(90, with_it["start"]) and 35 < without["last"] < 65


def test_measured_ranges_travel_with_the_weights_into_every_export(dino, tiles):
    dinocli.train(TINY, tiles, overrides=FIVE | {"data.bands": [5, 1]})
    stored = json.loads(dino("info", "runs/tiny", "--json").stdout)["preprocessing"]
    assert stored["range"][0] == pytest.approx([20, 100], abs=1.5) and stored["range"][1][1] > 40_000
    assert stored["mean"][0] == pytest.approx(0.5, abs=0.02) and stored["std"][0] == pytest.approx(
        0.354, abs=0.02
    )
    for form in ("hf", "timm", "onnx"):
        result = dino("export", "runs/tiny", "--format", form, "-o", form, "--json")
        assert json.loads(result.stdout)["max_difference"] < 1e-4 and "bands [5, 1] of 5" in result.stderr
        exec(json.loads(result.stdout)["snippet"], {})
    np.testing.assert_array_equal(*(dinocli.embed(tiles, model).embeddings for model in ("hf", "runs/tiny")))


@pytest.mark.parametrize("grey", [False, True])
def test_step_0_on_other_bands_equals_the_rgb_weights(weights, grey):
    for index in range(16):
        image = picture(index).convert("L" if grey else "RGB")
        planes = np.atleast_3d(image).transpose(2, 0, 1)
        for folder in ("rgb", "bands"):
            Path(folder, str(index % 2)).mkdir(parents=True, exist_ok=True)
        image.save(f"rgb/{index % 2}/{index}.png")
        tifffile.imwrite(
            f"bands/{index % 2}/{index}.tif",
            planes if grey else np.r_[planes[::-1], 255 - planes[:2]],
            imagej=True,
        )
    data = {"channels": 1} if grey else {"channels": 5, "rgb_bands": [3, 2, 1]}
    dinocli.train(
        TINY, "bands", overrides={"data": data, "model.init": weights, "optimizer.lr": 0, "train.steps": 1}
    )
    ours, released = (
        dinocli.embed(*pair, precision="fp32").embeddings
        for pair in (("bands", "runs/tiny"), ("rgb", weights))
    )
    np.testing.assert_allclose(ours, released, atol=1e-4)


def test_band_mistakes_name_the_key(tiles, weights):
    Image.new("RGB", (9, 9)).save("a.png")
    for data, overrides, message in [
        (tiles, {}, "data.channels"),
        ("a.png", FIVE, "3 bands where 5"),
        (tiles, FIVE | {"data.bands": [6]}, "data.bands must be"),
        (tiles, FIVE | {"data.mean": [0.5]}, "1 entries for 5 bands"),
        (tiles, FIVE | {"model.init": weights}, "data.rgb_bands"),
        (
            tiles,
            FIVE | {"model.init": weights, "data.rgb_bands": [3, 2, 1], "model.frozen_blocks": 1},
            "start at zero",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            dinocli.train(TINY, data, overrides=overrides)
