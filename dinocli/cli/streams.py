"""Standard output and error when their reader goes away, or cannot show a character."""

import errno
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO


class _Stream:
    def __init__(self, stream: Any, is_result: bool) -> None:
        stream.reconfigure(errors="backslashreplace")  # a Windows pipe is cp1252
        self._stream, self._is_result = stream, is_result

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
    sys.stdout, sys.stderr = _guarded(sys.stdout, is_result=True), _guarded(sys.stderr, is_result=False)
