"""Errors, the logger that carries notices, and the wording of numbers and lists in both."""

import json
import logging
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any

log = logging.getLogger("dinocli")


class DinoError(Exception):
    """A failure whose message is written for the user."""

    exit_status = 1


class UserError(DinoError):
    """The input is wrong. The message names the file or key and says what to change."""

    exit_status = 2


class Stopped(KeyboardInterrupt):
    """A signal ended the work."""

    def __init__(self, signal_number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def abbreviate(names: Iterable[object], shown: int = 3) -> str:
    """The first few names, and a count of the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + rest


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def optional_module(name: str, purpose: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise UserError(f"{purpose} needs {package}. Install it with: pip install {package}") from error


def shown(value: Any) -> str:
    """A value as a recipe would spell it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def as_tuples(value: Any) -> Any:
    """JSON and YAML give lists where frozen settings hold tuples."""
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def nearest_multiples(size: int, patch: int) -> str:
    below = size // patch * patch
    return f"{below} or {below + patch}" if below else str(patch)


def duration_in_words(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


def bytes_in_words(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def millions(count: int) -> str:
    return f"{count / 1e6:,.1f} M" if count >= 10**5 else f"{count:,}"


def first_line(error: BaseException) -> str:
    """Torch's errors run on for pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
