import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import dinocli
from tests.helpers import picture

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module", params=["facebook/dinov2-small", "facebook/dinov2-with-registers-small"])
def pair(request, released):
    return released(request.param), transformers.AutoModel.from_pretrained(request.param).eval()


@pytest.mark.parametrize("size", [(224, 224), (518, 518), (448, 224)])
@torch.no_grad()
def test_tokens_match_transformers(pair, size):
    ours, theirs = pair
    photo = torch.tensor(load_sample_images().images[0]).permute(2, 0, 1)[None] / 64 - 2
    pixels = F.interpolate(photo, size, mode="bilinear", antialias=True)
    expected = theirs(pixels).last_hidden_state
    torch.testing.assert_close(
        tuple(ours(pixels)), (expected[:, 0], expected[:, ours.arch.prefix :]), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("precision", "least"), [("fp32", 0.9999), ("auto", 0.999)])
@torch.no_grad()
def test_features_from_files_match_transformers(pair, precision, least):
    ours, theirs = pair
    picture(0, (37, 61)).save("small.png")
    paths = [*load_sample_images().filenames, "small.png"]
    processor = transformers.AutoImageProcessor.from_pretrained(ours.name)
    expected = theirs(**processor(images=list(map(Image.open, paths)), return_tensors="pt")).pooler_output
    embedded = dinocli.embed(paths, ours, precision=precision, fit="crop", full_decode=True).embeddings
    assert F.cosine_similarity(torch.from_numpy(embedded), expected).min() > least


@torch.no_grad()
def test_a_processor_that_names_no_class_has_that_of_its_model_type(released):
    name, paths = "google/vit-base-patch16-224", load_sample_images().filenames
    embedded = dinocli.embed(paths, released(name), precision="fp32", fit="crop", full_decode=True).embeddings
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        list(map(Image.open, paths)), return_tensors="pt"
    )
    expected = transformers.AutoModel.from_pretrained(name).eval()(**pixels).last_hidden_state[:, 0]
    assert F.cosine_similarity(torch.from_numpy(embedded), expected).min() > 0.9999


def test_a_released_model_sees_the_whole_image(pair):
    plain = picture(0, (448, 112))
    marked = plain.copy()
    marked.paste("red", (0, 0, 24, 112))
    whole, cropped = (dinocli.embed([plain, marked], pair[0], fit=fit).embeddings for fit in (None, "crop"))
    assert (cropped[0] == cropped[1]).all() and abs(whole[0] - whole[1]).max() > 0.5


def test_the_default_model_is_announced(dino, released):
    released("facebook/dinov2-small")
    picture(0).save("a.png")
    result = dino("embed", "a.png")
    assert (
        "facebook/dinov2-small is used" in result.stderr
        and len(json.loads(result.stdout)["embedding"]) == 384
    )
