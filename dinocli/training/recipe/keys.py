"""A recipe seen as a flat table of dotted keys, which is how it is merged, compared and shown."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, TypeVar, get_args

import yaml
from pydantic.fields import FieldInfo

from dinocli.errors import shown
from dinocli.training.methods import POLICIES
from dinocli.training.recipe.schema import Recipe, Section
from dinocli.training.recipe.values import Takes

LENGTH_KEYS = ("train.epochs", "train.steps", "train.minutes")
MODEL_KEYS = ("model.init", "distill.teacher")  # each a path or a hub id
# Unless they are given, these follow the starting weights or the images.
INPUT_KEYS = ("data.channels", "data.bands", "data.range", "data.mean", "data.std")
TILE_KEYS = ("data.tile", "data.tile_overlap", "data.tile_scale", "data.tile_mpp")
FOLLOWING_KEYS = (*INPUT_KEYS, "data.deep_only", *TILE_KEYS)
RETIRED_KEY = "train.cuda_graphs"  # which the recipes of stored runs still list


def keys_of_other_methods(recipe: Recipe) -> str:
    """Separated by spaces. A final dot means a section."""
    return " ".join(policy.keys for method, policy in POLICIES.items() if method != recipe.method)


def _fields(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), key + ".")
        else:
            yield key, field


@cache
def all_keys() -> dict[str, FieldInfo]:
    return dict(_fields(Recipe, ""))


@cache
def all_sections() -> frozenset[str]:
    return frozenset(key[:at] for key in all_keys() for at, char in enumerate(key) if char == ".")


def takes(key: str) -> str:
    field = all_keys()[key]
    described = [item.words for item in field.metadata if isinstance(item, Takes)]
    if described:
        return described[-1]
    *others, last = ("null" if word is None else word for word in get_args(field.annotation))
    return f"{', '.join(others)} or {last}"


def flatten(recipe: Recipe) -> dict[str, Any]:
    tree = recipe.model_dump(by_alias=True, mode="json")
    flat = {}
    for key in all_keys():
        value = tree
        for name in key.split("."):
            value = value[name]
        flat[key] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def from_values(values: Mapping[str, Any], given: Mapping[str, int] | None = None) -> Recipe:
    """Build a recipe. Without `given`, every value counts as written in one file."""
    recipe = Recipe.model_validate(nest(values))
    recipe._given = dict.fromkeys(values, 0) if given is None else given
    return recipe


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    return from_values(flatten(recipe) | dict(changes), recipe.given)


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)


def to_yaml(recipe: Recipe, left_open: Iterable[str] = ()) -> str:
    """Keys in `left_open` become comments, so that a copy does not set them."""
    other = tuple(keys_of_other_methods(recipe).split())  # they would only mislead
    defaults = flatten(Recipe())
    flat = {
        key: value
        for key, value in flatten(recipe).items()
        if (value or key not in (*LENGTH_KEYS, "train.course"))
        and not (key.startswith(other) and value == defaults[key])
    }
    text = yaml.dump(nest(flat), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    for key in left_open:
        name = key.rpartition(".")[2]
        text = text.replace(f"\n  {name}: ", f"\n  # {name}: ", 1)
    return text


def key_table() -> str:
    """The Markdown table in docs/recipes.md."""
    rows = ["| Key | Takes | Default | Meaning |", "|---|---|---|---|"]
    for key, field in all_keys().items():
        default = shown(field.default)
        rows.append(f"| `{key}` | {takes(key)} | {default and f'`{default}`'} | {field.description} |")
    return "\n".join(rows)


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
