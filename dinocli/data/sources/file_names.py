"""What a file's name says of it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from dinocli.errors import counted, log, some

SLIDE_EXTENSIONS = frozenset(("svs", "ndpi", "scn", "mrxs", "bif"))
TIFF_EXTENSIONS = frozenset(("tif", "tiff", "btf", "qptiff"))
EIGHT_BIT_EXTENSIONS = frozenset(("jpg", "jpeg", "jpe", "jfif", "webp", "bmp", "gif", "avif", "heic", "heif"))
IMAGE_EXTENSIONS = SLIDE_EXTENSIONS | TIFF_EXTENSIONS | EIGHT_BIT_EXTENSIONS | {"png", "ppm", "pgm"}
ARCHIVE_EXTENSIONS = ("tar", "parquet", "zip", "gz", "tgz", "bz2", "xz")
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


def only_images(
    source: str | None, names: Iterable[str], is_wanted: Callable[[str], bool] = lambda _: False
) -> Iterator[str]:
    """With a `source`, a notice counts the others."""
    passed_over: Counter[str] = Counter()
    for name in names:
        kind = extension(name.rpartition("/")[2])
        if kind in IMAGE_EXTENSIONS or is_wanted(name):
            yield name
        else:
            passed_over["." + kind if kind else "no extension"] += 1
    if passed_over and source:
        kinds = some(kind for kind, _ in passed_over.most_common())
        notice = (
            f"Passed over {counted(passed_over.total(), 'file')} in {source} for the extension ({kinds})."
        )
        if any(f".{kind}" in passed_over for kind in ARCHIVE_EXTENSIONS):
            log.warning(f"{notice} To read an archive, name the archive itself.")
        elif passed_over.keys() & {".csv", ".tsv"}:
            log.info(f"{notice} To take labels from a table, name the table itself.")
        else:
            log.info(notice)
