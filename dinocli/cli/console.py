"""Standard output for results and standard error for everything else, also when their reader goes away."""

import errno
import json
import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dinocli.errors import log
from dinocli.launching import own_rank

SECONDS_BETWEEN_PLAIN_LINES = 10
VERDICT_COLOURS = {"better": "green", "worse": "red", "no clear change": "yellow"}

# Markup is off, so that a file named [red] is printed as it is.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(stderr=True, markup=False, highlight=False, emoji=False)


@dataclass
class Mode:
    quiet: bool = False
    debug: bool = False


mode = Mode()


def printable(text: object) -> str:
    """Control characters and undecodable bytes as escapes, so that a name cannot drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def command(*words: object) -> str:
    return " ".join(shlex.quote(str(word)) for word in words)


def say(message: str, label: str = "", style: str = "") -> None:
    # Lines that start with spaces, and the one after them, are ours; any other break is in a name.
    lines = message.split("\n") if "\n  " in message else [message]
    err.print(Text.assemble((label, style), "\n".join(map(printable, lines))), soft_wrap=True)


def print_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value) + "\n")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(record.getMessage(), "Warning: ", "yellow")
        elif not mode.quiet:
            say(record.getMessage())


def show_notices() -> None:
    log.handlers = [_Notices()]
    # The first rank speaks for all.
    log.setLevel(logging.ERROR if own_rank() else logging.INFO)
    mode.quiet |= own_rank() > 0
    log.propagate = False


class Throttle:
    """Says when it is time for another plain line."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self) -> bool:
        if time.monotonic() - self._last < SECONDS_BETWEEN_PLAIN_LINES:
            return False
        self._last = time.monotonic()
        return True


def facts_table(facts: dict[str, object]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in facts.items():
        if text:
            table.add_row(name, printable(text))
    return table


@contextmanager
def progress_bar(description: str, total: int, live: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances it."""
    if live and err.is_terminal and not mode.quiet:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
        )
        with Progress(
            *columns, console=err, transient=True, redirect_stdout=False, refresh_per_second=4
        ) as bar:
            task = bar.add_task(printable(description), total=total)
            yield lambda count: bar.advance(task, count)
        return
    done = 0
    is_due = Throttle()

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if is_due():
            log.info(f"{description}: {done:,} of {total:,}")

    yield advance


def plain_table(names: Sequence[str], figures: Sequence[str] = ()) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in names:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(printable(heading), justify="right", overflow="fold")
    return table


class _Stream:
    def __init__(self, stream: Any, is_result: bool) -> None:
        stream.reconfigure(errors="backslashreplace")  # a Windows pipe is cp1252
        self._stream = stream
        self._is_result = is_result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            # Without this, Python fails again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not self._is_result:
                return  # nobody reads the notices, and the work goes on
            if error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL):
                raise SystemExit(0) from None  # the reader has all that it wants
            raise


def _guarded(stream: TextIO | None, is_result: bool) -> Any:
    return _Stream(stream or open(os.devnull, "w"), is_result)


def guard_streams() -> None:
    sys.stdout = _guarded(sys.stdout, is_result=True)
    sys.stderr = _guarded(sys.stderr, is_result=False)
