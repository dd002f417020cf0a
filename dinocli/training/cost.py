"""What a resolved recipe costs in arithmetic and memory, by counting."""

from dinocli import ranks
from dinocli.hardware import Hardware
from dinocli.model.architecture import Architecture
from dinocli.recipe.schedules import resolved
from dinocli.recipe.schema import Recipe
from dinocli.training.network import drop_rates
from dinocli.training.sharding import is_sharded_run

# Student, teacher, gradient and two moments in float32, and working copies.
BYTES_PER_PARAMETER = 26


def forward_flops(arch: Architecture, size: int, wanted: float = 1, kept: float = 1) -> float:
    """One crop, with `wanted` tokens read from the last block and a share `kept` of the other branches."""
    tokens, width = arch.tokens(size), arch.width
    feed_forward = (2 if arch.ffn == "mlp" else 3) * width * arch.hidden
    keys_and_values = 2 * width**2
    rest = 2 * width**2 + feed_forward + 2 * tokens * width
    embedding = tokens * arch.channels * arch.patch_size**2 * width
    body = (arch.depth - 1) * kept * tokens * (keys_and_values + rest)
    return 2 * (embedding + body + tokens * keys_and_values + wanted * rest)


def step_flops(recipe: Recipe, arch: Architecture, backbone_frozen: bool = False) -> float:
    """The matrix products that a step needs. Dropped branches and recomputation do not count."""
    crops, head = recipe.crops, recipe.head
    patches = arch.tokens(crops.global_.size) - arch.prefix
    masked = recipe.masks.probability * sum(recipe.masks.ratio) / 2 * patches if recipe.loss.ibot else 0
    kept = 1 - sum(drop_rates(recipe, arch.depth)) / arch.depth
    teacher = 2 * forward_flops(arch, crops.global_.size, 1 + masked)
    student = 2 * forward_flops(arch, crops.global_.size, 1 + masked, kept)
    student += crops.local.count * forward_flops(arch, resolved(crops.local.size), 1, kept)
    prototypes: int = resolved(head.prototypes)
    row = 2 * (head.width * (arch.width + head.width + head.bottleneck) + head.bottleneck * prototypes)
    heads = row * (4 * 2 * (1 + masked) + 3 * crops.local.count)
    return recipe.train.batch_size * (teacher + student * (1 if backbone_frozen else 3) + heads)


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
    blocks = 4 * arch.depth + 2 * block if recipe.train.activation_checkpointing else block * (arch.depth + 1)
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
