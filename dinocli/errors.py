"""The failures that are shown as one message, and the logger that carries notices."""

import logging
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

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


def some(names: Iterable[object], shown: int = 3) -> str:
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
