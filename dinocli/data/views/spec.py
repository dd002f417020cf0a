"""What a run's batches hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from dinocli.recipe.resolving import Resolver, significant
from dinocli.recipe.schema import Jitter, Masks


@dataclass(frozen=True)
class Augmentation:
    aspect: tuple[float, float]
    horizontal_flip: float
    vertical_flip: float
    quarter_turns: bool
    jitter: Jitter
    greyscale: float
    blur_sigma: tuple[float, float]
    rotation: float  # degrees either way

    @classmethod
    def resolve(cls, resolver: Resolver, size: int, quarter_turns: bool) -> "Augmentation":
        crops = resolver.recipe.crops
        # The paper's 0.1 to 2 at 224 px, in proportion, within the bounds that the key takes.
        low, high = (max(significant(sigma * size / 224), 0.001) for sigma in (0.1, min(2, 22400 / size)))
        return cls(
            crops.aspect,
            crops.horizontal_flip,
            crops.vertical_flip,
            quarter_turns,
            crops.jitter,
            crops.greyscale,
            resolver.auto("crops.blur_sigma", crops.blur_sigma, (low, high)),
            resolver.auto("crops.rotation", crops.rotation, 45.0 * quarter_turns),
        )


@dataclass(frozen=True)
class ViewSpec:
    """Crops of one size. `blur` and `solarize` hold a probability for each of an image's crops."""

    size: int
    scale: tuple[float, float]
    augmentation: Augmentation
    blur: tuple[float, ...] = (0,)
    solarize: tuple[float, ...] = (0,)
    masks: Masks | None = None

    @property
    def count(self) -> int:
        return len(self.blur)

    def masked_patches(self, patch_size: int) -> float:
        """In a crop, on average."""
        share = self.masks.probability * sum(self.masks.ratio) / 2 if self.masks else 0
        return share * (self.size // patch_size) ** 2


@dataclass(frozen=True)
class BatchSpec:
    size: int  # images, over all ranks
    seed: int
    views: Mapping[str, ViewSpec]
    patch_size: int
