"""What a file's name says of it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from dinocli.data.sources.splits import TEST, VALIDATION, role_of, words_of
from dinocli.errors import counted, log, some

IMAGE_EXTENSIONS = frozenset(
    (
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "png",
        "webp",
        "bmp",
        "gif",
        "tif",
        "tiff",
        "btf",
        "svs",
        "avif",
        "heic",
        "heif",
        "ppm",
        "pgm",
    )
)
ARCHIVE_EXTENSIONS = ("tar", "parquet", "zip", "gz", "tgz", "bz2", "xz")
_LIST_EXTENSIONS = ("txt", "lst", "csv", "tsv", "json", "jsonl", "mat", "xlsx")
# Roboflow saves each augmented copy of a picture as NAME.rf.HASH.jpg.
_AUGMENTED_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")


def extension(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return suffix.lower() if stem else ""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def is_image(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS


def original_of(name: str) -> str | None:
    """What the augmented copies of one picture share."""
    match = ".rf." in name and _AUGMENTED_COPY.search(name)
    return match[1] if match else None


def lists_a_split(name: str) -> bool:
    """As `test1.txt` and `train_test_split.txt` do. `test_0042.json` belongs to one image."""
    if extension(name) not in _LIST_EXTENSIONS:
        return False
    stem = name.rpartition("/")[2].rpartition(".")[0]
    words = set(words_of(stem))
    is_held_out = any(role_of(word) in (VALIDATION, TEST) or word in ("split", "splits") for word in words)
    return is_held_out and not re.search(r"\d{3}", stem)


def only_images(source: str | None, names: Iterable[str], split_lists: list[str]) -> Iterator[str]:
    """Adds to `split_lists` the other files that seem to say which images are held out."""
    passed_over: Counter[str] = Counter()
    for name in names:
        kind = extension(name.rpartition("/")[2])
        if kind in IMAGE_EXTENSIONS:
            yield name
        else:
            passed_over["." + kind if kind else "no extension"] += 1
            split_lists += [name] if lists_a_split(name) else []
    if passed_over and source:
        kinds = some(kind for kind, _ in passed_over.most_common())
        notice = (
            f"Passed over {counted(passed_over.total(), 'file')} in {source} for the extension ({kinds})."
        )
        if any(f".{kind}" in passed_over for kind in ARCHIVE_EXTENSIONS):
            log.warning(f"{notice} To read an archive, name the archive itself.")
        elif passed_over.keys() & {".csv", ".tsv"}:
            log.info(f"{notice} To take labels or splits from a table, name the table itself.")
        else:
            log.info(notice)
