"""What names such as `train`, `val` and `seg_test` mean."""

import difflib
import re

import numpy as np

from dinocli.data.sources.image_set import Column, Indices
from dinocli.errors import UserError, counted

TRAIN, VALIDATION, TEST = "train", "val", "test"
_ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "testset", "eval", "evaluation", "holdout"), TEST),
}
UNLABELLED = ("unlabeled", "unlabelled", "unsupervised")
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "f", "n"), False),
}
_LIKENESS_OF_A_TYPO = 0.7


def words_of(name: str) -> list[str]:
    """In lower case, parted at capitals, digits and punctuation."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(split: str) -> str | None:
    """TRAIN, VALIDATION or TEST, for any of their usual spellings."""
    return _ROLES.get(split.lower())


def truth_of(cell: str) -> bool | None:
    """None if it is no flag."""
    return _FLAGS.get(cell.lower())


def split_in_name(name: str) -> str | None:
    """The split that a name such as `train-00000-of-00008.parquet` or `seg_test` speaks of."""
    return next((word for word in words_of(name) if word in _ROLES), None)


def rows_of(splits: Column, role: str) -> Indices:
    return np.flatnonzero(splits.recoded([name for name in splits.names if role_of(name) == role]) >= 0)


def query_role(splits: Column) -> str | None:
    return next((role for role in (VALIDATION, TEST) if len(rows_of(splits, role))), None)


def refuse_typos(splits: Column, source: str) -> None:
    """`trian` beside `train` would lose its rows, and only the user knows what was meant."""
    counts = splits.counts()
    if not any(map(role_of, counts)):
        return
    for name, count in counts.items():
        near = difflib.get_close_matches(name.lower(), _ROLES, 1, _LIKENESS_OF_A_TYPO)
        # `test_simple` is a split of its own, and no slip.
        if near and not role_of(name) and abs(len(name) - len(near[0])) < 2:
            raise UserError(
                f"{source} has {counted(count, 'image')} in the split `{name}`. If {near[0]} was meant, "
                "correct it. To leave them out, give them a name such as `unused`."
            )
