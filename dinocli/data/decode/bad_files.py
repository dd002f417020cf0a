"""The one policy for files that cannot be read: name each once, count them, stop when there are too many."""

import errno
import os
from collections.abc import Callable

from dinocli.data.decode.decoding import DecodeIssues
from dinocli.data.options import DecodeOptions
from dinocli.errors import UserError, counted, log

NAMED_AT_MOST = 50
# Among a handful of files, a few bad ones are a large share but no sign of a wrong folder.
ALWAYS_TOLERATED = 10


class BadFiles:
    def __init__(self, total: int, options: DecodeOptions, silent: bool = False) -> None:
        self._warn: Callable[[str], None] = (lambda _: None) if silent else log.warning
        self.reasons: dict[str, str] = {}
        self._total, self._strict, self._max_share = total, options.strict, options.max_bad_share
        self._remarked: set[str] = set()

    def add(self, issues: DecodeIssues) -> None:
        for kind, (path, text) in issues.remarks.items():
            if kind not in self._remarked:
                self._remarked.add(kind)
                self._warn(f"{path} {text}")
        for path, reason in issues.unreadable.items():
            if self._strict:
                raise UserError(f"Cannot read {path}: {reason}. Without --strict it would be skipped.")
            if path not in self.reasons:
                self._skip(path, reason)

    def _skip(self, path: str, reason: str) -> None:
        self.reasons[path] = reason
        count = len(self.reasons)
        last = f"The last was {path}: {reason}."
        if reason == os.strerror(errno.ENOENT):
            last += " Paths in a list or table start at that file's folder."
        if count >= self._total:
            raise UserError(f"None of the images can be read. {last}")
        if count > max(self._max_share * self._total, ALWAYS_TOLERATED):
            raise UserError(
                f"{count:,} of {self._total:,} images cannot be read, which is more than "
                f"{self._max_share:.0%}. {last} Mend or remove them, or raise --max-bad-share."
            )
        if count <= NAMED_AT_MOST:
            self._warn(f"Skipped {path}: {reason}.")
        if count == NAMED_AT_MOST:
            self._warn("Further skipped files are only counted.")

    def report(self) -> None:
        if self.reasons:
            self._warn(
                f"Skipped {counted(len(self.reasons), 'file')} of {self._total:,} that could not be read."
            )
