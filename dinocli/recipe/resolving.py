"""Turning `auto` into values, and keeping a record of each choice."""

from typing import Any, Literal, TypeVar

from dinocli.recipe.keys import changed
from dinocli.recipe.schema import Recipe

T = TypeVar("T")


class Resolver:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._choices: dict[str, Any] = {}

    def auto(self, key: str, value: T | Literal["auto"], choice: T) -> T:
        """The recipe's `value` for `key`, or `choice` where that is auto."""
        return self.set(key, choice) if value == "auto" else value

    def set(self, key: str, value: T) -> T:
        self._choices[key] = value
        return value

    def record(self) -> Recipe:
        """The recipe with every choice written in. Planned again, it gives the same run."""
        return changed(self.recipe, self._choices)


def significant(value: float) -> float:
    """Four digits, so that a derived value reads well in a stored recipe."""
    return float(f"{value:.4g}")
