"""Listing empty files as images."""

from pathlib import Path

from dinocli.data.finding import find_images


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def rows(*sources):
    found = find_images(sources)
    return [
        (path, found.labels[row], found.splits[row], found.groups[row])
        for row, path in enumerate(found.paths())
    ]
