from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.decomposition import PCA

from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.hardware import choose_hardware
from dinocli.options import DecodeOptions
from dinocli.reports.maps import attention_maps, pca_pictures, principal_scores
from dinocli.weights.loading import load_model
from tests.helpers import TINY, picture, save
from tests.support.models import save_transformers_model


@pytest.mark.parametrize("registers", [0, 3])
def test_attention_equals_that_of_transformers(registers):
    save_transformers_model("m", registers)
    theirs = transformers.AutoModel.from_pretrained("m", attn_implementation="eager")
    embedder = Embedder(load_model("m"), FeatureSpec(), choose_hardware("cpu", "fp32"), DecodeOptions())
    image = torch.from_numpy(np.array(picture(0, (28, 12))))
    expected = theirs(embedder.normalised(image[None]), output_attentions=True).attentions[-1][
        0, :, 0, 1 + registers :
    ]
    torch.testing.assert_close(attention_maps(embedder, image, 28), expected.view(4, 3, 7).detach())


def test_components_equal_scikit_learns_and_their_signs_ignore_the_basis():
    torch.manual_seed(0)
    points = torch.randn(300, 8).exp() * torch.arange(1, 9)
    scores = principal_scores(points, points, 3)
    np.testing.assert_allclose(scores.abs(), np.abs(PCA(3).fit_transform(points)), atol=1e-3)
    turned = points @ torch.linalg.qr(torch.randn(8, 8)).Q
    torch.testing.assert_close(principal_scores(turned, turned, 3), scores, atol=1e-3, rtol=0)


def test_like_parts_get_like_colours_and_the_background_can_be_masked():
    torch.manual_seed(0)
    ground, *parts = torch.eye(8)[:5] + 3 * torch.eye(8)[7] * torch.tensor([0, 1, 1, 1, 1])[:, None]
    wide, tall = ground.repeat(5, 9, 1), ground.repeat(8, 4, 1)
    wide[2, 2:6] = tall[3:7, 1] = torch.stack(parts)
    one, other = map(np.array, pca_pictures([wide, tall], foreground_only=True))
    assert (one[2, 2:6] == other[3:7, 1]).all() and len(np.unique(one[2, 2:6], axis=0)) == 4
    assert not one[[0, 1, 3, 4]].any() and not other[:, [0, 2, 3]].any()


@pytest.mark.parametrize("kind", ["pca", "attention"])
def test_sheets_take_any_shape_and_several_models_and_repeat(dino, weights, kind):
    for index, size in enumerate([(60, 20), (20, 60), (1, 1)][: 3 if kind == "pca" else 2]):
        save(picture(index, size), Path(f"d/{index}.png"))
    Path("d/broken.png").touch()
    for name, models in (("a.png", 1), ("b.png", 1), ("c.png", 2)):
        dino("visualize", kind, "d", *["-m", weights] * models, "-o", name)
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()
    assert Image.open("c.png").height > Image.open("a.png").height > 256


def test_the_crop_sheet_shows_the_recipes_colours_and_masks(dino):
    for index in range(6):
        save(Image.new("RGB", (30, 20), (250, 10, 10)), Path(f"d/{index}.png"))

    def colours(*overrides):
        settings = [
            "crops={jitter: {probability: 0}, greyscale: 0, global: {solarize: 0}}",
            "loss.ibot=0",
            *overrides,
        ]
        dino(
            "visualize",
            "crops",
            "d",
            "--recipe",
            TINY,
            "-o",
            "a.png",
            "--overwrite",
            *(word for text in settings for word in ("--set", text)),
        )
        return set(
            map(tuple, np.unique(np.array(Image.open("a.png"))[30:].reshape(-1, 3), axis=0).tolist())
        ) - {(255,) * 3, (250, 10, 10)}

    assert colours("crops.local.count=0") == set()
    assert colours("loss.ibot=1") == {(128, 128, 128)}
    assert colours("crops.global.solarize=1") == {(5, 10, 10)}


def test_a_picture_needs_a_pictures_extension(dino, weights):
    picture(0).save("a.png")
    assert ".png" in dino("visualize", "pca", ".", "-m", weights, "-o", "out", status=2).stderr
