"""Resolving a recipe's `model` section and crop size, from the weights or from a survey of the images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dinocli import distributed
from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.image_set import ImageSet
from dinocli.data.loader import fixed_sample
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.errors import UserError, log, shown
from dinocli.hardware import Hardware
from dinocli.model.backbone import BackboneSpec, ModelSpec
from dinocli.model.timm_network import TimmArchitecture
from dinocli.model.vit.layers import ROTARY_BASE
from dinocli.model.vit.transformer import Architecture
from dinocli.options import DecodeOptions
from dinocli.training.methods import policy_of
from dinocli.training.recipe.checks import (
    SIZES,
    check_geometry,
    dimensions,
    is_deliberate,
    overruled,
    used_bands,
)
from dinocli.training.recipe.keys import changed, flatten
from dinocli.training.recipe.schema import Recipe
from dinocli.weights.model import Model


def with_own_shape(recipe: Recipe) -> Recipe:
    model = recipe.model
    ffn = ("swiglu" if model.arch == "giant" else "mlp") if model.ffn == "auto" else model.ffn
    shape = dict(zip(("model.width", "model.depth", "model.heads"), dimensions(model), strict=True))
    return changed(recipe, shape | {"model.ffn": ffn})


def _with_shape_of_network(recipe: Recipe, arch: TimmArchitecture, name: str) -> Recipe:
    """The keys that only our own transformer reads are refused."""
    switch = "model.init" if recipe.model.init else "model.arch"
    defaults = flatten(Recipe())
    if not policy_of(recipe).trains_timm_networks:
        raise UserError(f"{name} is {arch.describe()}, which only distill can train as model.init.")
    unread = ["model.positions", "model.registers", "model.ffn", "model.norm_eps", "model.stem"]
    unread += ["train.parallel", "optimizer.muon"]
    facts = {key: defaults[key] for key in unread} | {
        **{f"model.{key}": getattr(arch, key) for key in ("width", "depth", "patch_size")},
        **dict.fromkeys(("model.heads", "optimizer.layer_decay", "optimizer.patch_embed_lr_scale"), 1),
        **dict.fromkeys(("model.drop_path", "model.frozen_blocks"), 0),
        **dict.fromkeys(
            ("model.shrink_position_table", "train.compile", "train.activation_checkpointing"), False
        ),
        "model.arch": f"timm/{arch.timm}",
        "distill.centre_on": None,  # it has no last bias to move
    }
    return overruled(recipe, facts, switch, name)


def with_shape_of(
    recipe: Recipe, init: Model, switch: str = "model.init", is_student: bool = False
) -> Recipe:
    if isinstance(init.arch, TimmArchitecture):
        return _with_shape_of_network(recipe, init.arch, init.name)
    arch = init.vit.arch
    model = recipe.model
    names = ("width", "depth", "heads", "patch_size", "registers", "ffn", "norm_eps")
    facts = {f"model.{name}": getattr(arch, name) for name in names}
    facts["model.layerscale"] = (model.layerscale or 1.0) if arch.layerscale else None
    facts["model.stem"] = arch.stem or 0
    if arch.stem and not is_student and len(used_bands(recipe.data)) == arch.channels:
        # Its padding stands for the mean, so no other normalisation can be folded into its weights.
        facts |= {"data.mean": list(init.mean), "data.std": list(init.std)}
    facts["model.positions"] = "rotary" if arch.rotary_base else "table"
    if not is_student and is_deliberate(recipe, "model.arch", switch):  # a student is cut to fit
        # A stored recipe has every size written out, and the name that the run was started with.
        is_stored = "auto" not in (model.width, model.depth, model.heads) and (
            recipe.given["model.arch"] <= recipe.given.get("model.width", -1)
        )
        if (
            not is_stored
            and model.arch != "auto"
            and SIZES[model.arch] != (arch.width, arch.depth, arch.heads)
        ):
            raise UserError(
                f"model.arch is {model.arch}, but model.init decides the architecture, and {init.name} has "
                f"{arch.describe()}. Give model.init other weights, such as facebook/dinov2-base, or set it "
                "to null to train from scratch."
            )
    followed = overruled(recipe, facts, switch, init.name)
    values = flatten(recipe)
    defaults = flatten(Recipe())
    for key, fact in facts.items():
        if values[key] not in (fact, defaults[key], "auto"):
            log.info(f"{key} is {shown(fact)}, as in {init.name}, and not the recipe's {shown(values[key])}.")
    if arch.rotary_base:  # there is no table
        return overruled(followed, {"model.shrink_position_table": False}, switch, init.name)
    return followed


def fresh_architecture(recipe: Recipe, channels: int) -> Architecture:
    model = recipe.model
    size = recipe.crops.global_.size
    assert model.patch_size != "auto" and size != "auto"
    return Architecture(
        *dimensions(model),
        patch_size=model.patch_size,
        grid=size // model.patch_size,
        registers=model.registers,
        ffn="swiglu" if model.ffn == "swiglu" else "mlp",
        layerscale=model.layerscale is not None,
        norm_eps=model.norm_eps,
        channels=channels,
        rotary_base=ROTARY_BASE if model.positions == "rotary" else None,
        stem=model.stem or None,
    )


def model_spec(recipe: Recipe, arch: BackboneSpec, frozen: int) -> ModelSpec:
    model = recipe.model
    depth = arch.depth
    rate = model.drop_path
    rising = model.drop_path_shape == "rising"
    rates = [rate * index / max(depth - 1, 1) if rising else rate for index in range(depth)]
    mimetic = model.attention_init == "mimetic"
    return ModelSpec(arch, frozen, (0.0,) * frozen + tuple(rates[frozen:]), model.layerscale or 1.0, mimetic)


_IMAGES = 128
# The released model's features spread by 0.7 to 0.9 on photos, and 0.07 to 0.5 on cells, radar and clothes.
_SPREAD_OF_PHOTOS = 0.6
# How far a quarter turn may move the mean feature, squared, over the features' variance. It is up to 0.005
# for cells, skin and circuits, 0.016 for letters, and 0.08 or more for radar images with shadows and photos.
_MOST_SHIFT = 0.01
# A side of 8 patches is a quarter of the work of 16. A guess at when more steps gain less than more pixels.
_SMALL_GRID = 8
STEPS_FOR_OWN_SIZE = 4000
_LEAST_SPREAD = 1e-5  # above what bf16's rounding gives for one image twice


@dataclass(frozen=True)
class Survey:
    feature_spread: float  # one minus the mean cosine between images, or 0 unless they are like photos
    has_an_up: bool

    @property
    def like_photos(self) -> bool:
        return self.feature_spread > 0


def _sample(images: ImageSet, decoding: DecodeOptions, side: int) -> list[torch.Tensor]:
    """Bad files are left for the run to name. Each image is thinned, so that large ones take no memory."""
    issues = DecodeIssues()
    found = []
    for row in fixed_sample(len(images), _IMAGES).tolist():
        if (image := decode(images, row, decoding, side, issues)) is not None:
            stride = max(1, min(image.shape[:2]) // (4 * side))
            found.append(image[::stride, ::stride].clone())
    if not found:
        path, reason = issues.unreadable.popitem()
        raise UserError(f"None of the images can be read. The last was {path}: {reason}.")
    return found


def usual_side(images: ImageSet, decoding: DecodeOptions, most: int) -> float:
    """The median short side. Above `most`, it may come out too low."""
    return median(min(image.shape[:2]) for image in _sample(images, decoding, most))


def small_size(init: Model) -> int:
    return init.arch.fixed_size or min(_SMALL_GRID * init.patch_size, init.size)


def usual_size(init: Model) -> int:
    """Its own size, unless that is as large as the 518 px that some copies of DINOv2 state."""
    return init.arch.fixed_size or min(2 * _SMALL_GRID * init.patch_size, init.size)


def fill_own_size(init: Model, images: ImageSet, decoding: DecodeOptions) -> bool:
    """Whether the images are nearer to the model's own size than to its small one."""
    return usual_side(images, decoding, init.size) >= (small_size(init) + init.size) / 2


def survey(model: Model, images: ImageSet, decoding: DecodeOptions, hardware: Hardware) -> Survey:
    embedder = Embedder(model, FeatureSpec(), hardware, replace(decoding, range=None))
    pixels = torch.stack(
        [embedder.resizer(image) for image in _sample(images, embedder.decoding, model.size)]
    )
    if isinstance(model.arch, Architecture):
        # Training centres the features with this bias, after which any images would seem to spread widely.
        embedder.ready.backbone.offset.zero_()
    plain, turned = (
        F.normalize(
            torch.cat([torch.from_numpy(embedder(part)) for part in each.split(embedder.batch_size)]), dim=1
        )
        for each in (pixels, pixels.rot90(1, (1, 2)))
    )
    if len(plain) < 2:
        raise UserError("There is only one image to train on. Give more, or cut a large one with --tile.")
    spread = float(plain.var(0).sum())
    if not spread > _LEAST_SPREAD:
        raise UserError(
            "The images all look the same to the starting model, so there is nothing to "
            "learn. Check them with dino visualize pca."
        )
    moves = turned - plain
    # Less what chance alone would give so small a sample.
    shift = float(moves.mean(0).square().sum() - moves.var(0).sum() / len(moves))
    has_an_up = shift / spread > _MOST_SHIFT
    # Released models learned from upright photos. Satellite tiles spread as widely, but have much to gain.
    return distributed.broadcast(Survey(spread if has_an_up and spread > _SPREAD_OF_PHOTOS else 0, has_an_up))


class _Rung(NamedTuple):
    width: int
    depth: int
    side: int  # the most that an image is given


# The first is from `python -m benchmarks.time_to_quality`. The others are guesses, up to ViT-S at 224 px.
_LADDER = [
    _Rung(96, 2, 32),
    _Rung(128, 3, 48),
    _Rung(192, 4, 64),
    _Rung(256, 6, 96),
    _Rung(384, 8, 128),
    _Rung(384, 12, 224),
]
_HEAD_WIDTH = 32
_SMALLEST_SIDE = 32
IMAGES_FOR_A_PARAMETER = 1  # seen over the run; a guess
# Guesses.
_LARGEST_BATCH = 512
_BATCHES_IN_A_PASS = 4


def batch_sizes(recipe: Recipe, images: int, hardware: Hardware) -> list[int]:
    """The sizes that the run may take, smallest first. There are several only where speed decides."""
    train = recipe.train
    policy = policy_of(recipe)
    if train.batch_size != "auto":
        return [train.batch_size]
    if hardware.device.type == "cpu":
        wanted = [policy.usual_batch]
    elif train.steps or train.epochs:  # the batch then decides how much is learned, and must not vary
        wanted = [policy.usual_batch_on_a_gpu]
    else:
        wanted = [policy.usual_batch << n for n in range((_LARGEST_BATCH // policy.usual_batch).bit_length())]
    most = min(max(images // _BATCHES_IN_A_PASS, policy.usual_batch), images)
    for in_bank in (recipe.refine.images, recipe.refine.bank_size or "auto", recipe.distill.images):
        most = most if in_bank == "auto" else min(most, in_bank)
    ranks = distributed.world_size()
    return sorted({max(min(size, most) // ranks, 1) * ranks for size in wanted})


def _on_rung(recipe: Recipe, rung: _Rung, side: float) -> Recipe:
    model = recipe.model
    size = recipe.crops.global_.size
    patch = recipe.model.patch_size
    wanted = min(max(side, _SMALLEST_SIDE), rung.side) if size == "auto" else size
    if patch == "auto":
        usual = 16 if wanted > 128 else 8
        # Smaller patches would cost many times as much, so a size that needs them is refused.
        dividing = [n for n in range(usual // 2, 2 * usual + 1) if size != "auto" and size % n == 0]
        patch = min(dividing, key=lambda n: abs(n - usual), default=usual)
    sizes = {"crops.global.size": max(round(wanted / patch), 1) * patch if size == "auto" else size}
    if model.arch == "auto":
        width = rung.width if model.width == "auto" else model.width
        heads = 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH
        sizes["model.width"] = width
        sizes["model.depth"] = rung.depth if model.depth == "auto" else model.depth
        sizes["model.heads"] = heads if model.heads == "auto" else model.heads
    return with_own_shape(changed(recipe, sizes | {"model.patch_size": patch}))


def rungs(recipe: Recipe, images: ImageSet, decoding: DecodeOptions) -> Iterator[Recipe]:
    """The recipe with each set of sizes that it leaves open, smallest first."""
    size = recipe.crops.global_.size
    side = usual_side(images, decoding, _LADDER[-1].side) if size == "auto" else size
    is_open = size == "auto" or recipe.model.arch not in SIZES
    for rung in _LADDER if is_open else _LADDER[:1]:
        on_rung = _on_rung(recipe, rung, side)
        check_geometry(on_rung)
        yield on_rung
