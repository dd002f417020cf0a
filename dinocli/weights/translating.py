"""Finding the backbone in another program's tensors, and translating it to our names."""

import argparse
import math
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError, abbreviate, log
from dinocli.model.backbone import Backbone
from dinocli.model.vit.layers import ROTARY_BASE
from dinocli.model.vit.transformer import Architecture
from dinocli.weights.model import backbone_from

# Every layout has one tensor like this, and what stands before it is the backbone's prefix.
_PATCH_FILTERS = re.compile(r"(.*?)(patch_embed\.proj|embeddings\.patch_embeddings(\.projection)?)\.weight")
_TEACHER = re.compile(r"teacher|(?<![a-z])ema(?![a-z])|momentum")
_HEADS = re.compile(r"(\w*head\w*|classifier|pooler|fc|projectors?|local_cls_norm)\.")
_DEEPEST = 8


def unpickle(path: Path) -> Any:
    try:
        # A Namespace only holds values, and DINO's training checkpoints keep their arguments in one.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path} holds more than plain tensors{f' ({named[1]})' if named else ''}, or is damaged. "
            "Loading it could run code, so it is refused. Save its state dict alone, where it was trained."
        ) from error
    except Exception as error:  # a damaged file fails in the zip reader or anywhere in the unpickler
        raise UserError(f"{path} is damaged or not a PyTorch file ({type(error).__name__}).") from error


def tensors_in(content: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix[:-1], content
    elif isinstance(content, Mapping) and len(above) < _DEEPEST and id(content) not in above:
        for key, value in content.items():
            yield from tensors_in(value, f"{prefix}{key}.", (*above, id(content)))


def backbone_prefixes(names: Iterable[str]) -> list[str]:
    return [match[1] for name in names if (match := _PATCH_FILTERS.fullmatch(name))]


def _is_copy(tensors: Mapping[str, Tensor], prefix: str, of: str) -> bool:
    return all(
        (other := tensors.get(of + name.removeprefix(prefix))) is not None and torch.equal(tensor, other)
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    )


def _prefix_of_the_backbone(tensors: Mapping[str, Tensor], source: str) -> str:
    found = backbone_prefixes(tensors)
    if not found:
        raise UserError(
            f"{source} is not a DINO backbone: no tensor is a vision transformer's patch embedding."
        )
    # DINOv3 also keeps a frozen `gram_teacher`, which is an earlier model.
    teachers = [prefix for prefix in found if _TEACHER.search(prefix.lower()) and "gram" not in prefix]
    first, *others = chosen = teachers or found
    # DINOv3's trainer saves its teacher a second time, as `model_ema`.
    if not all(_is_copy(tensors, prefix, first) for prefix in others):
        raise UserError(
            f"{source} holds several backbones ({abbreviate(chosen)}), and it is not clear which is the "
            "result. Save the one that you want alone."
        )
    return first


def backbone_in(tensors: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Its tensors, without their prefix. Says what was taken and what was left."""
    prefix = _prefix_of_the_backbone(tensors, source)
    taken = {}
    left = set()
    for name, tensor in tensors.items():
        if name.startswith(prefix) and not _HEADS.match(name, len(prefix)):
            taken[name[len(prefix) :]] = tensor
        else:  # named as far as its first part that is not on the way to the backbone
            parts = name.split(".")
            ends = (end for end in range(1, len(parts)) if not prefix.startswith(".".join(parts[:end]) + "."))
            left.add(".".join(parts[: next(ends, len(parts))]))
    if prefix or left:
        rest = f", and left {abbreviate(sorted(left), 6)}" if left else ""
        log.info(f"Took {prefix.rstrip('.') or 'the backbone'} from {source}{rest}.")
    return taken


Tensors = dict[str, Tensor]
# Applied in turn.
_RENAMES = {
    r"^embeddings\.patch_embeddings(\.projection)?\.": "patch_embed.proj.",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.": "",
    r"^(reg_token|storage_tokens)$": "register_tokens",
    r"^layernorm\.": "norm.",
    r"^(encoder\.|model\.)?layers?\.": "blocks.",
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # Meta's chunks count their blocks over the whole model
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r".attn.\1.",
    r"\.attn\.([qv])_bias$": r".attn.\1.bias",
    r"\.(?:layer_scale([12])\.lambda1|gamma_([12]))$": r".ls\1\2.gamma",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.|\.mlp\.(down_proj|weights_out|w3)\.": ".mlp.fc2.",
    r"\.mlp\.(gate_proj|fc1_g|w1)\.": ".mlp.gate.",
    r"\.mlp\.(up_proj|fc1_x|w2|weights_in|w12)\.": ".mlp.fc1.",
}
_HEAD_WIDTH = 64
# SoViT-400m, ViT-H, ViT-g and ViT-G have 16 heads. The last is DINOv3's largest.
_OTHER_HEADS = {(width, False): 16 for width in (1152, 1280, 1408, 1664)} | {(4096, True): 32}


@dataclass(frozen=True)
class Known:
    """What a configuration says that tensors cannot."""

    heads: int | None = None
    norm_eps: float | None = None
    rotary_base: float | None = None
    antialias: bool | None = None
    size: int = 256


def renamed_by(patterns: Mapping[str, str], name: str) -> str:
    for pattern, replacement in patterns.items():
        name = re.sub(pattern, replacement, name)
    return name


def our_name(name: str) -> str:
    return renamed_by(_RENAMES, name)


def _renamed(theirs: Mapping[str, Tensor], source: str) -> Tensors:
    tensors = {}
    for their_name, tensor in theirs.items():
        name = our_name(their_name)
        if name in tensors:
            raise UserError(f"{source} has two tensors for {name}, of which one is {their_name}.")
        tensors[name] = tensor
    return tensors


def _join(tensors: Tensors, parts: list[str], whole: str) -> None:
    """A missing or misshapen part is left for the strict check to name."""
    if all(part in tensors for part in parts) and len({tensors[part].shape for part in parts}) == 1:
        joined = torch.cat([tensors.pop(part) for part in parts])
        tensors[whole] = joined


def _fuse_attention(tensors: Tensors, blocks: list[str], width: int, is_rotary: bool) -> bool:
    """Returns whether rotary keys have a bias."""
    has_key_bias = False
    kinds = {name.rpartition(".attn.")[2] for name in tensors}
    for attn in (f"{block}attn." for block in blocks):
        if "qkv.bias" not in kinds:  # a bias that no block has is zero
            tensors |= {
                f"{attn}{part}.bias": torch.zeros(width) for part in "qkv" if f"{part}.bias" not in kinds
            }
        for kind in ("weight", "bias"):
            _join(tensors, [f"{attn}{part}.{kind}" for part in "qkv"], f"{attn}qkv.{kind}")
        bias = tensors.get(f"{attn}qkv.bias")
        if is_rotary and bias is not None and bias.shape == (3 * width,):
            mask = tensors.pop(f"{attn}qkv.bias_mask", 1)
            tensors[f"{attn}qkv.bias"] = bias = torch.where(bias == 0, bias, bias * mask)
            has_key_bias |= bool(bias[width : 2 * width].any())
    return has_key_bias


def _fold_table(tensors: Tensors, registers: int) -> int:
    """timm's table may have no row for CLS, or rows for the registers too. Returns the grid's side."""
    table = tensors["pos_embed"]
    for front in (1, 0, 1 + registers):
        if (
            table.shape[1] > front
            and (grid := math.isqrt(table.shape[1] - front)) ** 2 + front == table.shape[1]
        ):
            if front > 1:
                tensors["register_tokens"] = tensors["register_tokens"] + table[:, 1:front]
            first = table[:, :1] if front else torch.zeros_like(table[:, :1])
            tensors["pos_embed"] = torch.cat([first, table[:, front:]], dim=1)
            return grid
    return max(1, math.isqrt(table.shape[1]))


def _from_periods(periods: Tensor, width: int, source: str) -> tuple[int, float]:
    """The heads and the base. Meta stores the periods rounded to bf16; other libraries use the exact ones."""
    count = periods.numel()
    exponents = torch.arange(count) / max(count, 1)
    bases = [ROTARY_BASE, *([float(periods.flatten()[-1]) ** (count / (count - 1))] if count > 1 else [])]
    for base in bases if count else ():
        if torch.allclose(periods.flatten().float(), base**exponents, rtol=0.01):
            return width // (4 * count), base
    raise UserError(f"The rotary periods of {source} are not powers of one base, as DINOv3's are.")


def _guessed_heads(width: int, is_rotary: bool, source: str) -> int:
    if width % _HEAD_WIDTH:
        raise UserError(
            f"{source} has width {width}, and does not say how many heads. Give it in a model's folder."
        )
    heads = _OTHER_HEADS.get((width, is_rotary), width // _HEAD_WIDTH)
    log.info(
        f"{source} does not say how many attention heads it has. {heads} is usual at its width, and is used."
    )
    return heads


def translate(theirs: Mapping[str, Tensor], known: Known, source: str) -> Backbone:
    tensors = _renamed(theirs, source)
    heads = known.heads
    base = known.rotary_base
    has_evas_names = any(name.endswith((".gamma_1", ".q_bias")) for name in theirs)
    if has_evas_names and "pos_embed" in tensors:
        raise UserError(
            f"{source} is an EVA or BEiT model, whose positions work otherwise. It is no DINO backbone."
        )
    periods = tensors.pop("rope_embed.periods", None)
    # Of the models in `transformers`, only DINOv3 names its patch embedding so.
    has_dinov3s_names = "embeddings.patch_embeddings.weight" in theirs or (
        has_evas_names and "reg_token" in theirs
    )
    is_rotary = bool(base) or periods is not None or has_dinov3s_names
    needed = {"patch_embed.proj.weight": 4, "blocks.0.mlp.fc1.weight": 2, "blocks.0.mlp.fc2.weight": 2}
    for name, dimensions in (needed if is_rotary else needed | {"pos_embed": 3}).items():
        if name not in tensors or tensors[name].ndim != dimensions:
            raise UserError(f"{source} is not a whole DINO backbone: it lacks {name}.")
    width, channels, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    if periods is not None:
        heads, base = _from_periods(periods, width, source)
    depth = 1 + max(int(match[1]) for name in tensors if (match := re.match(r"blocks\.(\d{1,3})\.", name)))
    blocks = [f"blocks.{index}." for index in range(depth)]
    has_key_bias = _fuse_attention(tensors, blocks, width, is_rotary)
    for mlp, kind in ((f"{block}mlp.", kind) for block in blocks for kind in ("weight", "bias")):
        _join(tensors, [f"{mlp}gate.{kind}", f"{mlp}fc1.{kind}"], f"{mlp}fc1.{kind}")
    hidden = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    if is_gated := len(tensors["blocks.0.mlp.fc1.weight"]) == 2 * hidden:
        tensors = {
            name.replace(".fc1.", ".w12.").replace(".fc2.", ".w3."): each for name, each in tensors.items()
        }
    tensors["mask_token"] = tensors.get("mask_token", torch.zeros(width)).reshape(1, -1)
    if not (registers := tensors.get("register_tokens", torch.empty(0)).numel() // width):
        tensors.pop("register_tokens", None)
    arch = Architecture(
        width=width,
        depth=depth,
        heads=heads or _guessed_heads(width, is_rotary, source),
        patch_size=patch_size,
        grid=max(1, known.size // patch_size) if is_rotary else _fold_table(tensors, registers),
        registers=registers,
        ffn="swiglu" if is_gated else "mlp",
        layerscale=any(name.endswith(".gamma") for name in tensors),
        norm_eps=known.norm_eps or (1e-5 if is_rotary else 1e-6),
        channels=channels,
        rotary_base=(base or ROTARY_BASE) if is_rotary else None,
        antialias=True if known.antialias and not registers and not is_rotary else None,
        key_bias=has_key_bias or None,
    )
    return backbone_from(arch.with_hidden(hidden), tensors, source)
