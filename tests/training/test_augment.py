import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as TF

from dinocli.data.preprocessing import Preprocessing, to_unit_range
from dinocli.training import augment as columns
from dinocli.training.augment import (
    Augmentation,
    ViewSpec,
    augment_all,
    augment_changed,
    draw_params,
    gaussian,
    identity_params,
    set_jitter,
)
from dinocli.training.recipe.keys import Resolver
from dinocli.training.recipe.recipe_files import load_recipe
from tests.helpers import make_plan
from tests.support.crops import crops_of


def on_arrays(augment):
    return lambda pixels, params, **options: augment(
        to_unit_range(pixels), torch.from_numpy(params), **options
    )


ADJUST = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
augmenters = pytest.mark.parametrize("augment", [on_arrays(augment_changed), on_arrays(augment_all)])


def noise(count, seed=0):
    pixels = torch.from_numpy(
        np.random.default_rng(seed).integers(0, 256, (count, 12, 12, 3), dtype=np.uint8)
    )
    pixels[:, 0, :3] = torch.tensor([[0, 0, 0], [255, 255, 255], [9, 9, 200]], dtype=torch.uint8)
    return pixels, pixels.permute(0, 3, 1, 2) / 255


def drawn(*overrides, blur=(0.5,), solarize=(0,), images=4000):
    recipe = load_recipe("dinov2-vits14", ["crops.blur_sigma=[0.1, 2]", *overrides])
    view = ViewSpec(
        12, (1, 1), Augmentation.resolve(Resolver(recipe), 12, recipe.crops.quarter_turns), blur, solarize
    )
    return draw_params(np.random.default_rng(0), view, images)


@augmenters
@given(seed=st.integers(0, 2**31))
def test_jitter_in_every_order_agrees_with_torchvision(augment, seed):
    orders = np.array(list(itertools.permutations(range(4))))
    amounts = np.random.default_rng(seed).uniform([0, 0, 0, -0.5], [2, 2, 2, 0.5], (24, 4))
    (pixels, floats), params = noise(24, seed), identity_params(24, 1)
    set_jitter(params, orders, amounts)
    for ours, expected, order, amount in zip(augment(pixels, params), floats, orders, amounts, strict=True):
        for operation in order:
            expected = ADJUST[operation](expected, amount[operation])
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@augmenters
def test_greyscale_blur_and_solarise_agree_with_torchvision(augment):
    switches, sigmas = np.array(list(itertools.product([0, 1], repeat=4))), np.linspace(0.1, 2, 16)
    (pixels, floats), params = noise(16), identity_params(16, 9)
    params[:, [columns.MIRROR, columns.GREY, columns.SOLARIZE]] = switches[:, :3]
    params[switches[:, 3] == 1, columns.KERNEL] = gaussian(sigmas, 9)[switches[:, 3] == 1]
    for ours, x, (mirror, grey, solarize, blur), sigma in zip(
        augment(pixels, params), floats, switches, sigmas, strict=True
    ):
        x = TF.horizontal_flip(x) if mirror else x
        x = TF.rgb_to_grayscale(x, 3) if grey else x
        x = TF.gaussian_blur(x, [9, 9], [sigma, sigma]) if blur else x
        torch.testing.assert_close(ours, TF.solarize(x, 0.5) if solarize else x, atol=1e-5, rtol=0)


def test_blur_probabilities_mean_what_they_say():
    overrides = ["crops={blur_sigma: [1, 2], horizontal_flip: 0, greyscale: 0, jitter: {probability: 0}}"]
    params, (pixels, floats) = (
        drawn(*overrides, blur=(0, 1, 0.1), solarize=(0, 0, 0), images=1000),
        noise(1000),
    )
    blurred = [
        (on_arrays(augment_changed)(pixels, params[:, crop]) != floats).flatten(1).any(1).float().mean()
        for crop in range(3)
    ]
    assert blurred == [0, 1, pytest.approx(0.1, abs=0.03)]


def test_the_other_probabilities_and_strengths():
    params = drawn(solarize=(0.2,))[:, 0]
    rates = params[:, [columns.MIRROR, columns.FLIP, columns.TRANSPOSE, columns.GREY, columns.SOLARIZE]].mean(
        axis=0
    )
    np.testing.assert_allclose(rates, [0.5, 0, 0, 0.2, 0.2], atol=0.025)
    assert (params[:, columns.HUE_SHIFT] != 0).mean() == pytest.approx(0.8, abs=0.025)
    assert np.abs(params[:, columns.HUE_SHIFT]).max() == pytest.approx(0.1, abs=0.002)
    assert params[:, columns.KERNEL].shape[1] == 9


@augmenters
def test_quarter_turns_are_the_four_rotations_and_no_mirror(augment):
    plain = "crops={quarter_turns: true, horizontal_flip: 0, greyscale: 0, jitter: {probability: 0}}"
    pixels, floats = noise(1)
    rotations = torch.stack([floats[0].rot90(turns, (1, 2)) for turns in range(4)])
    augmented = augment(pixels.expand(400, -1, -1, -1), drawn(plain, blur=(0,), images=400)[:, 0])
    matches = (augmented[:, None] - rotations).abs().flatten(2).amax(-1) < 1e-5
    assert (matches.sum(1) == 1).all() and matches.sum(0).min() > 70


def test_crops_are_normalised(images):
    batch = next(make_plan(images).training_batches())
    mean = (0.1, 0.2, 0.3)
    std = (0.5, 0.25, 2.0)
    normalised = crops_of(batch, "global", Preprocessing(mean=mean, std=std))
    torch.testing.assert_close(normalised, TF.normalize(crops_of(batch, "global"), mean, std))


@augmenters
def test_other_bands_get_their_own_brightness_and_contrast(augment):
    augmentation = Augmentation.resolve(
        Resolver(load_recipe("adapt", ["crops.horizontal_flip=0"])), 12, False
    )
    params = draw_params(np.random.default_rng(0), ViewSpec(12, (1, 1), augmentation), 20, bands=5)[:, 0]
    pixels = torch.cat([noise(20)[0], noise(20, 1)[0][..., :2]], dim=-1)
    assert len(np.unique(params[:, -10:])) > 100
    for ours, crop, factors in zip(
        augment(pixels, params, is_rgb=False), pixels, params[:, -10:], strict=True
    ):
        for band, plane in enumerate(crop.permute(2, 0, 1) / 255):
            expected = TF.adjust_contrast(TF.adjust_brightness(plane[None], factors[band]), factors[5 + band])
            torch.testing.assert_close(ours[band], expected[0], atol=1e-5, rtol=0)
