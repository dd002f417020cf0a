"""From YAML text to settings that remember where they were written."""

import difflib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from dinocli.errors import UserError
from dinocli.recipe.keys import all_keys, all_sections
from dinocli.recipe.schema import COMMAND_LINE

# What a bare value means where a schedule's mapping could stand.
_SHORTHANDS = {
    "teacher.temperature": ("start", "end"),
    "teacher.momentum": ("start", "end"),
    "optimizer.weight_decay": ("start", "end"),
    "optimizer.lr": ("peak",),
}
_TEXT_KEYS = {"extends", "description", "data.train", "data.eval", "model.init"}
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
    key, origin = key.strip(), f"--set {override}"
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
