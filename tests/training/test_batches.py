import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from dinocli.data.cropping import cut_crops
from dinocli.data.loader import ImageOrder
from dinocli.data.preprocessing import resize
from dinocli.training.augment import Augmentation, ViewSpec
from dinocli.training.batches import DRAWS, crop_draws, random_boxes, training_batches
from dinocli.training.masking import draw_mask_sizes, draw_masks
from dinocli.training.recipe.keys import Resolver
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.recipe.schema import Masks
from tests.helpers import TINY, make_plan, picture, save
from tests.support.crops import crop_box, crops_of, plain_crops

seeds = st.integers(0, 2**31)
ASPECT = (3 / 4, 4 / 3)
AUGMENTATION = Augmentation.resolve(Resolver(load_recipe(TINY)), 16, False)


def boxes_in(height, width, scale, draws):
    found = random_boxes(draws[None], np.array([[height, width]]), ViewSpec(16, scale, AUGMENTATION))
    return np.concatenate(found, axis=2)[0]


@given(seeds, st.integers(1, 3000), st.integers(1, 3000))
def test_a_crop_lies_inside_any_image_where_the_plain_twins_does(seed, height, width):
    draws = np.random.default_rng(seed).random((1, DRAWS))
    top, left, rows, columns = box = boxes_in(height, width, (0.05, 1), draws)[0]
    assert 0 <= top < top + rows <= height and 0 <= left < left + columns <= width
    assert tuple(box) == crop_box(draws[0], height, width, (0.05, 1), ASPECT)


def test_crop_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image = torch.zeros(3, 375, 500)
    theirs = [RandomResizedCrop.get_params(image, (0.32, 1), ASPECT) for _ in range(4000)]
    ours = boxes_in(375, 500, (0.32, 1), np.random.default_rng(0).random((4000, DRAWS)))
    np.testing.assert_allclose(
        *(np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)), atol=6
    )


@pytest.mark.parametrize(
    "crops", ["{}", "{rotation: 45, upright: 0.5}", "{rotation: 20, follow_shape: true}"]
)
def test_a_batchs_crops_are_the_plain_twins(crops):
    for index in range(16):
        save(picture(index, (50 + 3 * index, 90 - 2 * index)), Path(f"d/{index:02}.png"))
    plan = make_plan("d", f"crops={crops}", "crops={global: {size: 48}, local: {size: 24}}")
    batch = next(plan.training_batches(3))
    files = [torch.from_numpy(np.array(Image.open(plan.images.path(row)))) for row in batch.ids]
    for name, view in batch.views.items():
        ours = cut_crops(
            batch.pixels[batch.slots],
            torch.tensor(view.boxes),
            view.spec.size,
            view.spec.tilts,
            view.spec.reach,
        )
        theirs = plain_crops(files, crop_draws(plan.batches, 3)[name], view.spec)
        assert 255 * (ours - theirs).abs().mean((1, 2, 3)).max() < 1


@pytest.mark.parametrize("size", [(16, 12), (150, 200)])
def test_resizing_matches_pillows_bicubic(size):
    image = picture(0, (90, 70))
    ours = resize(torch.from_numpy(np.array(image)), *size).numpy().astype(int)
    assert np.abs(ours - np.array(image.resize(size[::-1], Image.Resampling.BICUBIC))).max() <= 2


@given(seeds, st.integers(1, 50), st.data())
def test_every_pass_holds_each_image_once(seed, images, data):
    size = data.draw(st.integers(1, images))
    order = ImageOrder(seed, images, size)
    stream = np.concatenate([order.batch(step) for step in range(images)])
    assert (np.sort(stream.reshape(size, images)) == np.arange(images)).all()
    assert (ImageOrder(seed, images, size).batch(images - 1) == stream[-size:]).all()


def test_half_of_each_groups_crops_are_masked_with_shares_spread_evenly():
    sizes = draw_mask_sizes(np.random.default_rng(0), Masks(), 48, 2, 1600)
    for group in np.split(sizes, 3):
        np.testing.assert_allclose(np.sort(group[group > 0]), np.arange(180, 800, 40), atol=20.5)
    assert {tuple(pair) for pair in (sizes > 0).tolist()} == {(a, b) for a in (0, 1) for b in (0, 1)}


def test_a_probability_too_low_for_one_group_is_met_over_the_batch():
    assert (
        np.count_nonzero(draw_mask_sizes(np.random.default_rng(0), Masks(probability=0.01), 200, 2, 9)) == 4
    )


def draw_mask(rng, grid, size):
    return draw_masks(rng, grid, np.array([[0, size], [grid, 1]]), slice(0, 2))[0, 1]


@given(seeds, st.integers(1, 20), st.floats(0, 0.5))
def test_a_mask_covers_nearly_its_size(seed, grid, share):
    size = max(1, round(share * grid**2))
    assert max(1, size - 3) <= draw_mask(np.random.default_rng(seed), grid, size).sum() <= size


@given(seeds)
def test_a_mask_is_made_of_blocks(seed):
    mask = np.pad(draw_mask(np.random.default_rng(seed), 16, 40).reshape(16, 16), 1)
    has_neighbour = sum(np.roll(mask, shift, axis) for shift in (1, -1) for axis in (0, 1))
    assert has_neighbour[mask].all()


def contents(batch):
    large, local = batch.views.values()
    arrays = (
        batch.ids,
        *(crops_of(batch, name) for name in batch.views),
        large.params,
        local.params,
        large.masks,
    )
    return [np.asarray(array).tobytes() for array in arrays]


def test_batches_depend_on_the_seed_and_step_alone(images):
    inline = make_plan(images).training_batches()
    expected = [contents(next(inline)) for _ in range(9)]
    with closing(make_plan(images, workers=3).training_batches(first_step=2)) as batches:
        assert [contents(next(batches)) for _ in range(7)] == expected[2:]
    for other in (expected[1], contents(next(make_plan(images, "train.seed=1").training_batches()))):
        assert all(one != two for one, two in zip(expected[0], other, strict=True))


def test_without_ibot_nothing_is_masked(images):
    assert next(make_plan(images, "loss.ibot=0").training_batches()).views["global"].masks is None


def test_a_batch_names_the_images_that_it_really_used(images):
    shutil.copytree(images, "d")
    plan = make_plan("d", "train.batch_size=36")
    Path(plan.images.path(5)).write_bytes(b"")
    ids = next(plan.training_batches()).ids
    assert len(ids) == 36 and set(ids) == set(range(36)) - {5}


def test_a_share_of_a_batch_is_that_part_of_the_whole(images):
    plan = make_plan(images, "crops={rotation: 30, upright: 0.5}")
    whole = next(plan.training_batches(2))
    part = next(training_batches(plan.decoded, plan.batches, 2, slice(5, 12)))
    assert torch.equal(crops_of(part, "local"), crops_of(whole, "local")[15:36])
    assert np.array_equal(part.views["global"].masks, whole.views["global"].masks[5:12])


@pytest.mark.parametrize(("turns", "degrees"), [(True, 45), (False, 0)])
def test_automatic_rotation_follows_the_quarter_turns(images, turns, degrees):
    plans = [make_plan(images, f"crops={{quarter_turns: {turns}, rotation: {each}}}") for each in ("auto", 0)]
    auto, upright = (next(plan.training_batches()).views["global"].boxes for plan in plans)
    assert plans[0].recipe.crops.rotation == degrees and np.array_equal(auto, upright) != turns
