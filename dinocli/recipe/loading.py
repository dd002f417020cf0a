"""Finding a recipe, following `extends`, applying overrides and checking the result."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dinocli.errors import UserError, log
from dinocli.files import read_text
from dinocli.recipe.checks import Conflict, check_recipe
from dinocli.recipe.keys import (
    INPUT_KEYS,
    LENGTH_KEYS,
    MODEL_KEYS,
    all_keys,
    flatten,
    from_values,
    keys_of,
    shown,
    takes,
)
from dinocli.recipe.parsing import Setting, parse_override, parse_recipe
from dinocli.recipe.schema import Recipe

MAX_RECIPE_BYTES = 256 * 1024
_PRINTED_IN_FULL = {*INPUT_KEYS, "data.full_decode", "model.norm_eps", "optimizer.clip_by"}
_PACKAGE = Path(__file__).resolve().parents[1]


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
    settings = _read(find_recipe(name), (), given)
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


def _suiting(path: Path, above: Sequence[Setting]) -> Path:
    """Released programs set the keys of DINOv2's loss on `demo`, and must keep working."""
    builtin, keys = builtin_recipes(), [setting.key for setting in above]
    theirs = next((key for key in keys if key.startswith(keys_of("dinov2"))), None)
    if path != builtin["demo"] or not theirs or "method" in keys:
        return path
    log.info(f"{theirs} belongs to DINOv2's loss, so demo-dinov2 stands in for demo.")
    return builtin["demo-dinov2"]


def _read(path: Path, children: tuple[Path, ...], above: Sequence[Setting]) -> list[Setting]:
    """`above` is what overrides this file."""
    path = _suiting(path, above)
    if path.resolve() in [child.resolve() for child in children]:
        chain = " → ".join(map(str, (*children, path)))
        raise UserError(f"These recipes extend each other in a loop: {chain}. Remove one `extends`.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is too large to be a recipe: the limit is {MAX_RECIPE_BYTES // 1024} KB.")
    inherited: list[Setting] = []
    own, written = [], list(parse_recipe(read_text(path), str(path)))
    for setting in written:
        if setting.key != "extends":
            own.append(_anchored(setting, path.parent))
            continue
        try:
            parent = find_recipe(shown(setting.value), path.parent)
        except UserError as error:
            raise UserError(f"{setting.origin}: {error}") from error
        theirs = _read(parent, (*children, path), [*written, *above])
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
    elif setting.key == "data.eval":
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
