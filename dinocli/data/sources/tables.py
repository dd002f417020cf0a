"""Delimited text as spreadsheets save it, for label tables and for embeddings."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from dinocli.errors import UserError

_DELIMITERS = ",;\t|"
_LINES_ABOVE_A_HEADER = 30
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9.]+")


def guard_cell(text: str) -> str:
    """Keep a spreadsheet from running text as a formula. `unguard_cell` undoes it."""
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguard_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # the wrong delimiter can make one cell of a long line
        return []


class Table:
    """The header is the early line with the most `known` names, so a title above it does no harm."""

    def __init__(self, lines: Iterable[str], name: str, known: Callable[[Sequence[str]], int]) -> None:
        lines = iter(lines)
        early = list(islice(lines, _LINES_ABOVE_A_HEADER)) or [""]

        def fitness(choice: tuple[int, str]) -> tuple[int, bool, int, int]:
            cells = _cells(early[choice[0]], choice[1])
            return known(cells), sum(map(bool, cells)) > 1, -choice[0], len(cells)

        at, self.delimiter = max(
            ((at, mark) for at in range(len(early)) for mark in _DELIMITERS), key=fitness
        )
        self.name, self.line, self.header = name, at + 1, _cells(early[at], self.delimiter)
        self.above = [_cells(line, self.delimiter) for line in early[:at]]
        self._rest = chain(early[at + 1 :], lines)

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that holds something, with its line number, as long as the header."""
        reader = csv.reader(self._rest, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        width = max((at + 1 for at, heading in enumerate(self.header) if heading), default=0)
        header = [heading.lower() for heading in self.header[:width]]
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells[width:]):
                    raise UserError(
                        f"{self.name}, line {self.line + reader.line_num}: there are more cells than "
                        f"columns. Put quotes round any text that holds {self.delimiter!r}."
                    )
                if any(cells) and [cell.lower() for cell in cells[:width]] != header:
                    padding = [""] * (width - len(row))
                    yield self.line + reader.line_num, [*map(unguard_cell, cells), *padding]
        except csv.Error as error:
            line = self.line + reader.line_num
            raise UserError(f"{self.name}, line {line}: this is not a valid table ({error}).") from error
