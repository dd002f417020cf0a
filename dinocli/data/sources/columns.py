"""Which of a table's columns hold the path, the label, the split and the group."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from dinocli.errors import UserError, some

# Each role's own name comes first, and wins. The others count only where a table has just one of them.
_USUAL_NAMES = {
    "path": "path filename file filepath image img imagepath imgpath imagename imgname imagefile fname "
    "paths filepaths filenames",
    "label": "label labels finelabel class classname category",
    "split": "split",
    "group": "group",
}
_SUBJECTS = (
    "patient|pat|subject|subj|participant|person|individual|donor|animal|mouse|lesion|slide|case|study|scene"
    "|specimen|video"
)
_SUBJECT_COLUMN = re.compile(rf"(?:{_SUBJECTS})(?:id|uid|no|nr|num|number|name|code)?|groupid")
SUBJECT_FOLDER = re.compile(rf"(?:{_SUBJECTS})(?:[\W_].*|(?-i:[A-Z]+))", re.IGNORECASE)


def plain_name(heading: str) -> str:
    """`File name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\s_-]+", "", heading).casefold()


def is_subject(heading: str) -> bool:
    """Whether such a column names what several images may be of."""
    return bool(_SUBJECT_COLUMN.fullmatch(re.sub(r"[.#]", "", plain_name(heading))))


@dataclass(frozen=True)
class Columns:
    """The names that the user gave."""

    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None

    @property
    def options(self) -> list[str]:
        return [f"--{role}-column (data.{role}_column)" for role, name in asdict(self).items() if name]

    def candidates(self, role: str, header: Sequence[str]) -> list[int]:
        names, given = list(map(plain_name, header)), getattr(self, role)
        if given in header:
            return [at for at, heading in enumerate(header) if heading == given]
        own, *others = [plain_name(given)] if given else _USUAL_NAMES[role].split()
        if role == "group" and not given:
            others = [name for name in names if is_subject(name)]
        taken = {plain_name(name) for name in asdict(self).values() if name and not given}
        wanted = {own} if own in names and own not in taken else set(others) - taken
        return [at for at, name in enumerate(names) if name in wanted]

    def place(self, role: str, header: Sequence[str], source: str) -> int | None:
        """None where the table has no such column, or leaves the choice open."""
        found, given = self.candidates(role, header), getattr(self, role)
        if given and not found:
            raise UserError(f"{source}: there is no column `{given}`, only: {some(header, 8)}.")
        if len(found) > 1 and len({plain_name(header[at]) for at in found}) == 1:
            raise UserError(f"{source}: there are two `{header[found[0]]}` columns. Remove one.")
        return found[0] if len(found) == 1 else None
