"""The page on which people look at images and label them: one file, which needs no server and no network."""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import find_images, images_named
from dinocli.data.image_set import COLUMNS, ImageSet, file_and_box
from dinocli.data.names import JUNK, TRAIN, role_of
from dinocli.data.stacks import file_in
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.journal import digest
from dinocli.errors import UserError, abbreviate, log
from dinocli.files import Output, output
from dinocli.options import DecodeOptions, ProgressBar
from dinocli.reports.sheets import as_picture, data_uri, default_bands, over_grey, scaled, template

MOST_CARDS = 500
_TABLE = "labels.csv"
_SIDES = (640, 512, 400, 320, 256, 200, 160, 128, 96)
_BYTES_FOR_PICTURES = 9_000_000  # for up to MOST_CARDS pictures, so that the page can be mailed


class Card(NamedTuple):
    name: str  # the path, with the box of a tile
    note: str = ""
    guess: str | None = None  # it is saved only if someone accepts it
    group: str | None = None
    split: str | None = None
    overlay: Callable[[], Image.Image] | None = None  # shown over a grey copy, beside the image

    @classmethod
    def of(cls, items: Labelled, row: int, note: str = "", guess: str | None = None) -> "Card":
        return cls(items.name(row), note, guess, items.groups[row], items.splits[row])


class Section(NamedTuple):
    title: str
    cards: Sequence[Card]


class Shortlist:
    """Of however many cards, each section keeps those of the lowest rank. They share a page evenly."""

    def __init__(self, titles: Iterable[str], most: int = MOST_CARDS) -> None:
        self.titles, self._most, self._added = list(titles), most, 0
        self._heaps: list[list[tuple[float, int, Card]]] = [[] for _ in self.titles]

    def add(self, section: int, rank: float, card: Card) -> None:
        heap, self._added = self._heaps[section], self._added + 1
        (heapq.heappush if len(heap) < self._most else heapq.heappushpop)(heap, (-rank, -self._added, card))

    def sections(self) -> list[Section]:
        ranked = [sorted(heap, reverse=True) for heap in self._heaps]
        dealt = islice(filter(None, chain.from_iterable(zip_longest(*ranked))), self._most)
        kept = {number for _, number, _ in dealt}
        return [
            Section(title, [card for _, number, card in own if number in kept])
            for title, own in zip(self.titles, ranked, strict=True)
        ]


def first_groups(groups: Iterable[Sequence[Card]]) -> list[Section]:
    """As many as a page holds."""
    sections, room = list[Section](), MOST_CARDS
    for cards in groups:
        if sections and len(cards) > room:
            break
        sections.append(Section(f"{len(sections) + 1}", cards[:room]))
        room -= len(cards)
    return sections


def open_page(
    path: str | os.PathLike[str] | None,
    overwrite: bool,
    inputs: Sequence[str | Path],
    is_in_memory: bool = False,
) -> AbstractContextManager[Output | None]:
    if path is None:
        return nullcontext()
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--page takes a name that ends in .html, not {path}.")
    if is_in_memory:
        raise UserError("A page saves labels by each image's path, so it needs files.")
    return output("page", Path(path), overwrite, inputs)


def _within(picture: Image.Image, most_bytes: float) -> str:
    for side in _SIDES:
        uri = data_uri(scaled(picture, min(side, max(picture.size))))
        if len(uri) <= most_bytes:
            break
    return uri


def _pictures(
    images: ImageSet, row: int, decoding: DecodeOptions, overlay: Callable[[], Image.Image] | None
) -> Iterator[Image.Image]:
    if (pixels := decode(images, row, decoding, _SIDES[0], DecodeIssues())) is not None:
        picture = as_picture(pixels, default_bands(pixels.shape[2]))
        yield (picture := scaled(picture, min(_SIDES[0], max(picture.size))))
        if overlay:
            yield over_grey(picture, overlay())


def _folders(names: Iterable[str]) -> set[str]:
    return {*map(os.path.realpath, {*map(os.path.dirname, names)})}


def _is_text(name: str) -> bool:
    """A name that is not UTF-8 cannot stand in labels.csv."""
    return not any("\ud800" <= each <= "\udfff" for each in name)


@dataclass
class Page:
    title: str
    lines: Sequence[str]
    sections: Sequence[Section]
    earlier: Sequence[Labelled] = ()  # the examples, whose labels Save writes again
    classes: Sequence[str] = ()  # beside those of `earlier`
    side_by_side: bool = False
    own: Labelled | None = None  # the set's own labels, which all others correct
    source: str | None = None  # of the examples
    _folder: Path = field(init=False)

    def _path(self, name: str) -> str:
        """From the page's folder, so that it names no more folders than it must."""
        return os.path.relpath(name, self._folder)

    def _group(self, name: str, group: str | None) -> str | None:
        """A file is the group of its tiles and frames anyway, under whichever path it is read."""
        return None if group in (file_and_box(name)[0], file_in(name)) else group

    def _labelled(self, cards: list[Card], page: Path) -> tuple[list[Labelled], str]:
        """The sets whose labels Save writes, with corrections last, and the name of its table.

        That must lose nothing of a `labels.csv` beside the page. But one of other images stays out of a page
        that will be mailed.
        """
        sets, table = [*filter(None, [self.own]), *self.earlier], self._folder / _TABLE
        if not table.exists():
            return sets, _TABLE
        with suppress(UserError):
            beside = find_images([str(table)], for_labels=False)
            ours = chain((card.name for card in cards), *(map(each.name, range(len(each))) for each in sets))
            if _folders(beside.paths()) & _folders(ours):
                is_older = (
                    self.source
                    and os.path.isfile(self.source)
                    and os.path.getmtime(self.source) > table.stat().st_mtime
                )
                sets.insert(len(sets) - len(self.earlier) * bool(is_older), beside)
                return sets, _TABLE
        name = f"{page.stem}-{_TABLE}"
        log.info(
            f"The {_TABLE} beside the page is of other images, or cannot be read. So the page saves {name}."
        )
        return sets, name

    def _rows(self, sets: list[Labelled]) -> list[dict[str, Any]]:
        rows = dict[str, dict[str, Any]]()
        for items in sets:
            for row in range(len(items) if items.labels.used else 0):
                if _is_text(name := items.name(row)):
                    empty = {"path": (path := self._path(name)), "label": "", "split": None, "group": None}
                    cells = items.labels[row], items.splits[row], self._group(name, items.groups[row])
                    rows.setdefault(path, empty).update(
                        each for each in zip(COLUMNS, cells, strict=True) if each[1]
                    )
        return list(rows.values())

    def _read(
        self, cards: Iterable[Card], decoding: DecodeOptions, progress: ProgressBar
    ) -> dict[str, list[str]]:
        overlays = {card.name: card.overlay for card in cards}
        count = len(overlays) + sum(map(bool, overlays.values()))
        most_bytes, found = _BYTES_FOR_PICTURES / min(max(count, 1), MOST_CARDS), {}
        with progress("Drawing the page", len(overlays)) as advance:
            for images, options in images_named(sorted(overlays), decoding):
                for row in range(len(images)):
                    if (name := images.name(row)) in overlays:
                        pictures = _pictures(images, row, options, overlays[name])
                        found[name] = [_within(each, most_bytes) for each in pictures]
                        advance(1)
        if missing := [name for name in overlays if not found.get(name)]:
            if len(missing) == len(overlays):
                raise UserError(
                    f"The page needs the images, and cannot read {abbreviate(missing)}. With a file from "
                    "dino embed, work in the folder in which that was run."
                )
            log.warning(f"The page lacks {abbreviate(missing)}, which cannot be read.")
        return found

    def write(self, out: Output, decoding: DecodeOptions, progress: ProgressBar) -> None:
        self._folder, cards = out.path.parent.resolve(), [card for _, own in self.sections for card in own]
        if unnamed := [card.name for card in cards if not _is_text(card.name)]:
            log.warning(f"The page lacks {abbreviate(unnamed)}, because a table cannot hold such a name.")
        read = self._read((card for card in cards if _is_text(card.name)), decoding, progress)
        places = {uri: at for at, uri in enumerate(dict.fromkeys(u for own in read.values() for u in own))}
        sets, table = self._labelled(cards, out.path)
        earlier = self._rows(sets)
        # Where there are splits, only the train split gives examples. A held-out image stays held out.
        roles = {
            role_of(name): name
            for name in (*(row["split"] for row in earlier), *(card.split for card in cards))
            if name
        }
        train = roles.get(TRAIN, TRAIN) if any(roles) else None
        if not any(row["split"] for row in earlier):
            earlier = [row | {"split": train} for row in earlier]

        def described(card: Card) -> dict[str, Any]:
            return {
                "path": self._path(card.name),
                "note": card.note,
                "guess": card.guess,
                "split": card.split if role_of(card.split or "") else train,
                "group": self._group(card.name, card.group),
                "pictures": [places[uri] for uri in read[card.name]],
            }

        classes = [*self.classes, *sorted(row["label"] for row in earlier)]
        data = {
            "table": table,
            "junk": JUNK,
            "classes": [name for name in dict.fromkeys(classes) if name not in ("", JUNK)],
            "earlier": earlier,
            "sections": [
                {"title": title, "cards": [described(card) for card in own if read.get(card.name)]}
                for title, own in self.sections
                if own
            ],
            "pictures": list(places),
        }
        # The browser keeps the work under this, so another page never takes it.
        data["id"] = digest([str(self._folder), data])
        text = template("labelling.html.jinja").render(
            title=self.title, lines=self.lines, side_by_side=self.side_by_side, data=data
        )
        out.staged.write_text(text, encoding="utf-8")
