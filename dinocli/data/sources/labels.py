"""Labels as people type them: one class spelled several ways, and words that mean no label."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from dinocli.data.sources.image_set import Column
from dinocli.errors import counted, log, some

_NO_LABEL = re.compile(r"#?n/a|n\.a\.?|<na>|nan|null|\?+|-+|-1|na|unlabell?ed|unsorted|to ?do|tbd|")
_UNSURE = ("none",)  # as often the class of parts with no defect
_CASE_MATTERS = re.compile(r"\w|(?:(\w)\1)+", re.IGNORECASE)  # letters, and genotypes such as AaBb


def _spelling(label: str) -> str:
    """What is left when case, spacing and the way to write a number are set aside."""
    text = re.sub(r"\x1b\[[0-9;]*m|[\u200b\ufeff]", "", label).strip()
    if len(text) < 2:
        return text
    text = re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", text))
    text = re.sub(r"^0*([0-9]+)([.,]0{0,2})?$", r"\1", text)
    words = re.split(r"[\s_\x00-\x1f]+", text)
    joined = " ".join(word if _CASE_MATTERS.fullmatch(word) else word.casefold() for word in words)
    return re.sub(r"(?<!\d) | (?!\d)", "", joined)  # `1 12` is not `11 2`


def _is_among_its_kind(label: str, others: list[str]) -> bool:
    """As `?` is among other signs, `-1` beside `1`, and `NA` among codes of two letters."""
    if label == "-1":
        return set(others) <= {"0", "1", "+1"} or any(re.fullmatch(r"-[0-9]+", each) for each in others)
    if label.lower() == "na":
        return 2 * sum(len(each) == 2 and each.isalpha() for each in others) > len(others) > 2
    return bool(re.fullmatch(r"[?-]+", label)) and any(re.fullmatch(r"[^\w\s?-]+", each) for each in others)


def _blanks(names: Iterable[str]) -> set[str]:
    texts = {name: name.strip() for name in names}
    others = [text for text in texts.values() if not _NO_LABEL.fullmatch(text.lower())]
    return {
        name
        for name, text in texts.items()
        if _NO_LABEL.fullmatch(text.lower()) and not _is_among_its_kind(text, others)
    }


def renamed(labels: Column, names: dict[str, str | None]) -> Column:
    merged = Column.of(names.get(name, name) for name in labels.names)
    return Column(np.append(merged.codes, np.int32(-1))[labels.codes], merged.names)


def cleaned(labels: Column, source: str) -> Column:
    """Each class under its commonest spelling."""
    counts = labels.counts()
    blanks, spellings = _blanks(counts), dict[str, list[str]]()
    for name in sorted(counts.keys() - blanks, key=lambda name: (name != name.strip(), -counts[name], name)):
        spellings.setdefault(_spelling(name), []).append(name)
    if blanks:
        images = counted(sum(map(counts.__getitem__, blanks)), "image")
        log.info(f"In {source}, {some(f'`{name}`' for name in sorted(blanks))} means no label ({images}).")
    merges = [names for names in spellings.values() if len(names) > 1]
    if merges:
        said = (f"{' and '.join(f'`{name}`' for name in rest)} as `{first}`" for first, *rest in merges)
        log.info(f"In {source}, took {some(said)}.")
    if unsure := [f"`{name}`" for name in counts if name.lower() in _UNSURE]:
        log.info(f"In {source}, {some(unsure)} is a class. For no label, leave the label empty.")
    return renamed(labels, dict.fromkeys(blanks) | {name: first for first, *rest in merges for name in rest})


def spelled_as(labels: Column, classes: Iterable[str], source: str) -> Column:
    """With another set's spelling of the classes that they share."""
    theirs = {_spelling(name): name for name in classes}
    names = {name: same for name in labels.counts() if (same := theirs.get(_spelling(name), name)) != name}
    if names:
        log.info(f"In {source}, took {some(f'`{name}` as `{same}`' for name, same in names.items())}.")
    return renamed(labels, dict(names))
