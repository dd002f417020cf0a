"""What a resolved recipe costs in arithmetic and memory, by counting."""

from dinocli import ranks
from dinocli.engine.network import drop_rates
from dinocli.engine.sharding import is_sharded_run
from dinocli.hardware import Hardware
from dinocli.model.vit.architecture import Architecture
from dinocli.recipe.schedules import resolved
from dinocli.recipe.schema import Recipe

# Student, teacher, gradient and two moments in float32, and working copies.
BYTES_PER_PARAMETER = 26


def _flops_by_part(arch: Architecture, size: int, wanted: float) -> tuple[float, float, float]:
    """One crop's embedding, one whole block, and the last block with `wanted` tokens read from it."""
    tokens, width = arch.tokens(size), arch.width
    feed_forward = (2 if arch.ffn == "mlp" else 3) * width * arch.hidden
    keys_and_values = 2 * width**2
    rest = 2 * width**2 + feed_forward + 2 * tokens * width
    embedding = tokens * arch.channels * arch.patch_size**2 * width
    return (
        2 * embedding,
        2 * tokens * (keys_and_values + rest),
        2 * (tokens * keys_and_values + wanted * rest),
    )


def forward_flops(arch: Architecture, size: int) -> float:
    """One crop's CLS token."""
    embedding, block, last = _flops_by_part(arch, size, 1)
    return embedding + (arch.depth - 1) * block + last


def step_flops(recipe: Recipe, arch: Architecture, backbone_frozen: bool = False) -> float:
    """The matrix products that a step needs. Dropped branches and recomputation do not count."""
    crops, head = recipe.crops, recipe.head
    patches = arch.tokens(crops.global_.size) - arch.prefix
    masked = recipe.masks.probability * sum(recipe.masks.ratio) / 2 * patches if recipe.loss.ibot else 0
    frozen = recipe.model.frozen_blocks
    kept_blocks = sum(1 - rate for rate in drop_rates(recipe, arch.depth)[frozen:-1])
    passes = 1 if backbone_frozen else 3

    def student(size: int, wanted: float) -> float:
        embedding, block, last = _flops_by_part(arch, size, wanted)
        lowest = embedding + frozen * block if frozen else passes * embedding
        return lowest + passes * (kept_blocks * block + last)

    embedding, block, last = _flops_by_part(arch, crops.global_.size, 1 + masked)
    shared = embedding + frozen * block if frozen and not recipe.loss.ibot else 0
    teacher = embedding + (arch.depth - 1) * block + last - shared
    backbones = 2 * (teacher + student(crops.global_.size, 1 + masked))
    backbones += crops.local.count * student(resolved(crops.local.size), 1)
    prototypes: int = resolved(head.prototypes)
    row = 2 * (head.width * (arch.width + head.width + head.bottleneck) + head.bottleneck * prototypes)
    heads = row * (4 * 2 * (1 + masked) + 3 * crops.local.count)
    return recipe.train.batch_size * (backbones + heads)


def guessed_seconds(flops: float, hardware: Hardware, threads: int) -> float:
    """Right to within a small factor, and the same every time. It only guides defaults."""
    rate = {"cuda": 1e14, "mps": 3e12}.get(hardware.device.type, 2e11 * threads)
    return flops / rate * (3 if hardware.precision == "fp32" else 1)


def activation_bytes(recipe: Recipe, arch: Architecture, hardware: Hardware) -> int:
    """What one image keeps alive for the backward pass: its global crops, or its local ones if more."""
    crops = recipe.crops
    tokens = max(
        2 * arch.tokens(crops.global_.size), crops.local.count * arch.tokens(resolved(crops.local.size))
    )
    block = 12 + 16 * hardware.dtype.itemsize
    depth = arch.depth - recipe.model.frozen_blocks
    blocks = 4 * depth + 2 * block if recipe.train.activation_checkpointing else block * (depth + 1)
    return tokens * arch.width * blocks


def parameter_counts(recipe: Recipe, arch: Architecture) -> tuple[int, int]:
    """Of the backbone, and of the heads. Counted, so that an absurd model is refused before it is built."""
    width, head = arch.width, recipe.head
    inner = arch.hidden * (1 if arch.ffn == "mlp" else 2)
    block = (
        4 * width * (width + 1)
        + inner * (width + 1)
        + width * (arch.hidden + 1)
        + width * (4 + 2 * arch.layerscale)
    )
    stem = width * (arch.channels * arch.patch_size**2 + 1) + width * (arch.grid**2 + 3 + arch.registers)
    mlp = head.width * (width + head.width + 2) + head.bottleneck * (head.width + 1)
    counts: list[int] = [resolved(head.prototypes)]
    counts += [head.patch_prototypes] if head.patch_prototypes and recipe.loss.ibot else []
    heads = sum(
        mlp + count * head.bottleneck + (count if head.gain == "per_prototype" else 1) for count in counts
    )
    return stem + arch.depth * block + 2 * width, heads


def parameters_on_a_device(recipe: Recipe, arch: Architecture) -> int:
    backbone, heads = parameter_counts(recipe, arch)
    return backbone // (ranks.count() if is_sharded_run(recipe) else 1) + heads
