"""Labels, splits and groups in columns that go by other names: one-hot classes, `is_test`, `patient_id`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from dinocli.data.sources.columns import is_subject, plain_name
from dinocli.data.sources.image_set import Annotation, Findings
from dinocli.data.sources.splits import TEST, TRAIN, VALIDATION, role_of, truth_of, words_of
from dinocli.errors import UserError, some

_MOST_SPLITS = 10
_FLAG_WORDS = {"is", "in", "for", "image", "set", "split"}
Rows = Callable[[], Iterable[Sequence[str]]]


@dataclass(frozen=True)
class ColumnRoles:
    places: dict[str, int]  # of the columns that hold a label, a split or a group as text
    one_hot: dict[int, str]  # each column's class
    flags: dict[int, str]  # each column's split

    def read(self, cells: Sequence[str]) -> tuple[Annotation, Annotation, Annotation]:
        """A row's label, split and group."""
        found = {role: cells[at] for role, at in self.places.items()}
        label = next((name for at, name in self.one_hot.items() if truth_of(cells[at])), found.get("label"))
        split = self._flagged(cells) if self.flags else found.get("split", "").lower()
        return label, split, found.get("group")

    def _flagged(self, cells: Sequence[str]) -> str:
        """Without a flag that is set, a row is on the side that has no column."""
        ticked = {role for at, role in self.flags.items() if truth_of(cells[at])}
        if ticked:
            return next(role for role in (TEST, VALIDATION, TRAIN) if role in ticked)
        if TRAIN not in self.flags.values():
            return TRAIN
        return TEST if len(self.flags) == 1 else "unused"


def _values(rows: Rows, places: Iterable[int]) -> dict[int, Counter[str]]:
    """Of the columns that have only a few."""
    values = {at: Counter[str]() for at in places}
    for cells in rows():
        for at in list(values):
            values[at][cells[at] if at < len(cells) else ""] += 1
            if len(values[at]) >= _MOST_SPLITS:
                del values[at]
        if not values:
            break
    return values


def _flag_role(heading: str, values: Counter[str]) -> str | None:
    words = [word for word in words_of(re.sub(r"(?i)^is", "is ", heading)) if word not in _FLAG_WORDS]
    ticked = sum(count for value, count in values.items() if truth_of(value))
    if words == ["valid"] and 2 * ticked >= values.total():  # so it says which rows are sound
        return None
    return role_of(words[0]) if len(words) == 1 else None


def _holds_splits(values: Counter[str]) -> bool:
    roles = {role_of(value) for value in values if value}
    return TRAIN in roles or (bool(roles) and None not in roles)


def column_roles(
    source: str, header: Sequence[str], rows: Rows, named: dict[str, int], findings: Findings
) -> ColumnRoles:
    """`named` has the columns that were found by their names, or given."""
    places, unused = (
        dict(named),
        [at for at, heading in enumerate(header) if heading and at not in named.values()],
    )
    values = _values(rows, [*unused, *(at for role, at in named.items() if role == "split")])
    binary = [
        at
        for at, seen in values.items()
        if any(seen) and all(truth_of(each) is not None for each in seen if each)
    ]
    flags = {at: role for at in binary if (role := _flag_role(header[at], values[at]))}

    # A bare `train` among other such columns is a class.
    one_hot = {at: header[at] for at in binary if at in unused and (at not in flags or role_of(header[at]))}
    if "label" in places or len(one_hot) < 2 or one_hot.keys() <= flags.keys():
        one_hot = {}
    elif any(sum(bool(truth_of(cells[at])) for at in one_hot) > 1 for cells in rows()):
        findings.warnings.append(
            f"Some rows of {source} tick several of {some(one_hot.values())}. An image can have one label, "
            "so these columns are not used."
        )
        one_hot = {}
    flags = {at: role for at, role in flags.items() if at not in one_hot and places.get("split", at) == at}

    if flags:
        places.pop("split", None)
    elif "split" not in places:
        found = [at for at, seen in values.items() if _holds_splits(seen)]
        if len(found) > 1:
            names = some(header[at] for at in found)
            raise UserError(f"{source} has several columns of splits ({names}). Choose with --split-column.")
        if found:
            places["split"] = found[0]
        findings.warnings += [
            f"The column `{header[at]}` of {source} is not used. For splits, it must say train, val or test."
            for at in unused
            if not found and plain_name(header[at]) in ("subset", "partition")
        ]
    subjects = [header[at] for at in unused if is_subject(header[at])]
    if "group" not in places and subjects:
        findings.unclear_groups.append(
            f"Several columns of {source} could say which images belong together ({some(subjects, 6)}). Name "
            "the widest, such as the patient, with --group-column (data.group_column)."
        )

    said = [f"`{header[at]}` is the {role}" for role, at in places.items() if header[at].lower() != role]
    said += [f"`{header[at]}` marks the {role} split" for at, role in flags.items()]
    said += [f"the columns {some(one_hot.values())} are the classes"] if one_hot else []
    findings.notices += [f"In {source}, {', '.join(said)}."] if said else []
    return ColumnRoles(places, one_hot, flags)
