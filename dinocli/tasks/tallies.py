"""Summing up the answers of a task on whole images: how many of each class or tag, with intervals."""

from collections.abc import Sequence
from typing import Any, Protocol

from dinocli.embedding.rows import Row, write_rows
from dinocli.files import Output

_SHOWN = 20


class Tally:
    def __init__(self) -> None:
        self.images = 0
        self.unfamiliar = 0

    def add(self, group: str, answer: Row, values: list[float]) -> None:
        self.images += 1
        self.unfamiliar += answer["unfamiliar"]

    def section_titles(self) -> list[str]:
        """For the page."""
        return ["Guesses"]

    def summary(self) -> dict[str, Any]:
        return {}

    def in_words(self) -> str:
        return (
            f"Not counted, because they are unlike every example: {self.unfamiliar:,}."
            if self.unfamiliar
            else ""
        )

    def write(self, out: Output) -> None:
        """Write the table of --counts."""
        raise NotImplementedError


class Counter(Protocol):
    """As `calibration.Counts`."""

    def add(self, group: str, probabilities: list[float], is_unfamiliar: bool = False) -> None: ...
    def groups(self) -> list[str]: ...
    def images(self, group: str) -> list[int]: ...
    def of(self, group: str | None = None) -> list[tuple[int, int, int]]: ...


class CountTally(Tally):
    """The head's values are probabilities, one for each name."""

    def __init__(self, names: Sequence[str], counter: Counter, is_calibrated: bool) -> None:
        super().__init__()
        self._names = names
        self._counter = counter
        self._is_calibrated = is_calibrated

    def add(self, group: str, answer: Row, values: list[float]) -> None:
        super().add(group, answer, values)
        self._counter.add(group, values, answer["unfamiliar"])

    def _counts(self, group: str | None = None) -> dict[str, dict[str, int | None]]:
        is_known = self._is_calibrated
        return {
            name: {"count": count, "low": low if is_known else None, "high": high if is_known else None}
            for name, (count, low, high) in zip(self._names, self._counter.of(group), strict=True)
        }

    def _counts_in_words(self) -> dict[str, str]:
        """The commonest comes first."""
        ranked = sorted(self._counts().items(), key=lambda item: -(item[1]["count"] or 0))
        return {
            name: f"{own['count']:,}"
            + (f" ({own['low']:,} to {own['high']:,})" if self._is_calibrated else "")
            for name, own in ranked
        }

    def section_titles(self) -> list[str]:
        counts = self._counts_in_words()
        return [f"{name}: about {counts[name]}" for name in self._names]

    def summary(self) -> dict[str, Any]:
        return {"counts": self._counts()}

    def in_words(self) -> str:
        shown = list(self._counts_in_words().items())[:_SHOWN]
        widest = max(len(name) for name, _ in shown)
        lines = [f"Estimated counts{', with 95% intervals' if self._is_calibrated else ''}:"]
        lines += [f"  {name:{widest}}  {text}" for name, text in shown]
        if len(self._names) > _SHOWN:
            lines.append(f"  and {len(self._names) - _SHOWN:,} more")
        return "\n".join([*lines, super().in_words()]).rstrip()

    def write(self, out: Output) -> None:
        def row(group: str) -> Row:
            counts = self._counts(group)
            cells = {f"{key}_{name}": value for name, own in counts.items() for key, value in own.items()}
            familiar, unfamiliar = self._counter.images(group)
            return {"group": group, "images": familiar + unfamiliar, "unfamiliar": unfamiliar} | cells

        groups = self._counter.groups()
        write_rows(out, dict.fromkeys(row(groups[0]), int) | {"group": str}, map(row, groups))
