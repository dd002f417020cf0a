"""Finding and parsing a recipe, following `extends`, and applying overrides."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from dinocli.errors import UserError, shown
from dinocli.files import read_text
from dinocli.training.recipe.checks import check_recipe
from dinocli.training.recipe.keys import (
    INPUT_KEYS,
    LENGTH_KEYS,
    MODEL_KEYS,
    RETIRED_KEY,
    all_keys,
    all_sections,
    flatten,
    from_values,
    takes,
)
from dinocli.training.recipe.schema import COMMAND_LINE, Conflict, Recipe

# What a bare value means where a schedule's mapping could stand.
_SHORTHANDS = {
    "teacher.temperature": ("start", "end"),
    "teacher.momentum": ("start", "end"),
    "optimizer.weight_decay": ("start", "end"),
    "optimizer.lr": ("peak",),
}
_TEXT_KEYS = {"extends", "description", "data.train", "data.eval", "data.examples", "model.init"}
_TEXT_KEYS |= {f"data.{role}_column" for role in ("path", "label", "split", "group")}
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    origin: str
    layer: int = COMMAND_LINE


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `1e-4` as text, which nobody who writes it means."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_recipe(text: str, name: str) -> list[Setting]:
    root = _compose(text, name)
    if root is None:
        raise UserError(f"{name} is empty. Start from a built-in recipe: dino recipes dinov2-vits14")
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{name} is not a recipe: it should hold `key: value` lines.")
    return list(_section("", root, lambda node: f"{name}, line {node.start_mark.line + 1}"))


def parse_override(override: str) -> list[Setting]:
    key, equals, text = override.partition("=")
    key = key.strip()
    origin = f"--set {override}"
    if not equals or not text.strip():
        raise UserError(f"{origin}: write it as KEY=VALUE, such as train.steps=1000.")
    if key == "extends":
        raise UserError(f"{origin}: only a recipe file can extend another.")
    node = _compose(text, origin) or yaml.ScalarNode(_NULL, "null")
    return list(_entry(key, node, origin, lambda _: origin))


def _compose(text: str, name: str) -> yaml.Node | None:
    try:
        node: yaml.Node | None = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "escape" in str(error.problem):
            advice = " Put a path with backslashes in single quotes."
        if ":\xa0" in text:
            advice = " A colon is followed by a no-break space, as in text from a web page. Retype it."
        raise UserError(f"{name}{line}: this is not valid YAML ({error.problem}).{advice}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{name}: this is not valid YAML ({str(error).splitlines()[0]}).") from error
    return node


def _section(prefix: str, node: yaml.MappingNode, where: Callable[[yaml.Node], str]) -> Iterator[Setting]:
    seen = set()
    for name, value in node.value:
        if not isinstance(name, yaml.ScalarNode):
            raise UserError(f"{where(name)}: a key must be a plain name.")
        key = prefix + name.value
        if key in seen:
            raise UserError(f"{where(name)}: {key} is written twice. Join the two, or remove one.")
        seen.add(key)
        if key != RETIRED_KEY:
            yield from _entry(key, value, where(name), where)


def _entry(key: str, node: yaml.Node, origin: str, where: Callable[[yaml.Node], str]) -> Iterator[Setting]:
    # The walk follows the schema, so aliases cannot make it long.
    if key in all_keys() or key == "extends":
        yield Setting(key, _value(key, node, origin), origin)
    elif key not in all_sections():
        raise UserError(f"{origin}: there is no key {key}. Did you mean {_nearest(key)}?")
    elif isinstance(node, yaml.MappingNode):
        yield from _section(key + ".", node, where)
    elif key in _SHORTHANDS:
        value = _value(key, node, origin)
        yield from (Setting(f"{key}.{name}", value, origin) for name in _SHORTHANDS[key])
    elif node.tag != _NULL:
        example = next(name for name in all_keys() if name.startswith(key + "."))
        raise UserError(f"{origin}: {key} is a section and takes keys of its own, such as {example}.")


def _value(key: str, node: yaml.Node, origin: str, depth: int = 0) -> Any:
    # Only two keys have lists in a list, and those are pairs; so aliases cannot blow a value up.
    if isinstance(node, yaml.SequenceNode) and (
        depth == 0 or (key in ("data.range", "train.course") and (depth, len(node.value)) == (1, 2))
    ):
        return [_value(key, item, origin, depth + 1) for item in node.value]
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{origin}: {key} takes a plain value or a flat list, with nothing nested in it.")
    if key in _TEXT_KEYS and node.tag != _NULL:  # a folder named 2024 or 007 is still a folder
        return node.value
    try:
        return _Loader("").construct_document(node)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise UserError(f"{origin}: cannot read the value of {key}.") from error


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        names = difflib.SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2])
        return difflib.SequenceMatcher(None, key, known).ratio() + names.ratio()

    key = key[:80].lower()
    return max([*all_keys(), *sorted(all_sections()), "extends"], key=likeness)


MAX_RECIPE_BYTES = 256 * 1024
_PRINTED_IN_FULL = {*INPUT_KEYS, "data.full_decode", "model.norm_eps", "optimizer.clip_by"}
_PACKAGE = Path(__file__).resolve().parents[2]


def builtin_recipes() -> dict[str, Path]:
    # A wheel carries them inside the package; a checkout keeps them beside it.
    root = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
    return dict(sorted((path.stem, path) for path in (root / "recipes").glob("*.yaml")))


def find_recipe(name: str, folder: Path = Path()) -> Path:
    builtin = builtin_recipes()
    if name in builtin:
        return builtin[name]
    path = folder / os.path.expanduser(name)
    if os.path.isfile(path):
        return path
    close = difflib.get_close_matches(name, builtin, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The built-in ones are {', '.join(builtin)}."
    raise UserError(f"There is no recipe file or built-in recipe {name}. {advice}")


def load_recipe(name: str, overrides: Sequence[str] = (), options: Mapping[str, Any] | None = None) -> Recipe:
    """`overrides` are KEY=VALUE texts. `options` are values by key, and win over them."""
    given = [setting for override in overrides for setting in parse_override(override)]
    given += [Setting(key, value, "the command line") for key, value in (options or {}).items()]
    settings = _read(find_recipe(name), ())
    merged = _merge(settings + [_anchored(setting, Path()) for setting in given])
    try:
        recipe = from_values(
            {key: setting.value for key, setting in merged.items()},
            {key: setting.layer for key, setting in merged.items()},
        )
        check_recipe(recipe)
    except ValidationError as error:
        raise UserError(_explain(error, merged)) from error
    except Conflict as conflict:
        origin = next((merged[key].origin for key in reversed(merged) if key in conflict.keys), name)
        raise UserError(f"{origin}: {conflict}") from conflict
    return recipe


def portable_text(name: str) -> str:
    """A recipe as it is written. The demo's path to its images is made absolute, so that a copy works."""
    path = find_recipe(name)
    if name not in builtin_recipes():
        return read_text(path)
    return re.sub(
        r"\.\./examples/\S+",
        lambda match: json.dumps(str((path.parent / match[0]).resolve())),
        read_text(path),
    )


def _read(path: Path, children: tuple[Path, ...]) -> list[Setting]:
    if path.resolve() in [child.resolve() for child in children]:
        chain = " → ".join(map(str, (*children, path)))
        raise UserError(f"These recipes extend each other in a loop: {chain}. Remove one `extends`.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is too large to be a recipe: the limit is {MAX_RECIPE_BYTES // 1024} KB.")
    inherited: list[Setting] = []
    own = []
    for setting in parse_recipe(read_text(path), str(path)):
        if setting.key != "extends":
            own.append(_anchored(setting, path.parent))
            continue
        try:
            parent = find_recipe(shown(setting.value), path.parent)
        except UserError as error:
            raise UserError(f"{setting.origin}: {error}") from error
        theirs = _read(parent, (*children, path))
        inherited = [item for item in theirs if item.key != "description"]
    keys = {setting.key for setting in own}
    if keys >= _PRINTED_IN_FULL and "method" not in keys:
        # Version 1 printed these keys whether or not they were set, and read their defaults as unset.
        defaults = flatten(Recipe())
        own = [each for each in own if each.key not in INPUT_KEYS or each.value != defaults[each.key]]
    layer = 1 + max((setting.layer for setting in inherited), default=-1)
    return inherited + [replace(setting, layer=layer) for setting in own]


def _anchored(setting: Setting, folder: Path) -> Setting:
    """Make paths absolute, so that a resolved recipe means the same from any folder."""

    def absolute(path: Any) -> Any:
        if not isinstance(path, str) or path in ("", "-") or "\0" in path:
            return path
        whole = folder / os.path.expanduser(path)
        if "\\" in path and not os.path.exists(whole):  # written on Windows
            whole = folder / os.path.expanduser(path.replace("\\", "/"))
        return os.path.abspath(whole)

    value = setting.value
    if setting.key == "data.train":
        value = [] if value is None else list(map(absolute, value if isinstance(value, list) else [value]))
    elif setting.key in ("data.eval", "data.examples"):
        value = absolute(value)
    elif setting.key in MODEL_KEYS and isinstance(value, str) and os.path.exists(absolute(value)):
        value = absolute(value)  # anything else may be a hub id
    return replace(setting, value=value)


def _merge(settings: Iterable[Setting]) -> dict[str, Setting]:
    merged: dict[str, Setting] = {}
    for setting in settings:
        if setting.key in LENGTH_KEYS and setting.value is not None:
            merged |= {key: replace(setting, key=key, value=None) for key in LENGTH_KEYS}
            merged.pop("train.course", None)  # it belonged to another length
        merged.pop(setting.key, None)  # keeps the table in the order of writing
        merged[setting.key] = setting
    return merged


def _explain(error: ValidationError, merged: Mapping[str, Setting]) -> str:
    place = ".".join(map(str, error.errors()[0]["loc"])) + "."
    setting = next(setting for key, setting in merged.items() if place.startswith(key + "."))
    default = all_keys()[setting.key].default
    advice = f" {shown(default)} would do." if default not in ("", (), None) else ""
    if isinstance(setting.value, str) and re.fullmatch(r"[-+.\deE]*\d|true|false", setting.value):
        advice = " If it is in quotes, remove them."
    value = repr(setting.value) if isinstance(setting.value, str) else shown(setting.value)
    return f"{setting.origin}: {setting.key} is {value[:80]}, but it takes {takes(setting.key)}.{advice}"


def default_folder(recipe_name: str) -> Path:
    return Path("runs") / Path(recipe_name).stem
