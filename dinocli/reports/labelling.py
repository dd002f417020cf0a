"""The page on which people look at images and label them: one file, which needs no server and no network."""

import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import chain, compress, count, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from dinocli.data.decode.decoding import DecodeIssues, decode
from dinocli.data.finding import images_named
from dinocli.data.image_set import COLUMNS, Column, ImageSet, ImageSetBuilder, file_and_box
from dinocli.data.label_values import NO_TAG, TAG_SEPARATOR, tags_of
from dinocli.data.labels_file import holds_only_a_pages_columns, is_table, listed_in, newest_download
from dinocli.data.names import TRAIN, role_of
from dinocli.data.stacks import file_in
from dinocli.data.tables import LEAVE_OUT
from dinocli.embedding.embeddings import Labelled
from dinocli.embedding.kept import digest
from dinocli.errors import UserError, abbreviate, log
from dinocli.files import Output, output
from dinocli.options import Columns, DecodeOptions, ProgressBar
from dinocli.reports.sheets import (
    as_picture,
    data_uri,
    default_bands,
    in_heat_colours,
    over_grey,
    scaled,
    template,
)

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
    is_left_out: bool = False  # unless a person keeps it
    is_original: bool = False  # of the copies beside it, so "Select all" passes over it

    @classmethod
    def of(cls, items: Labelled, row: int, note: str = "", guess: str | None = None) -> "Card":
        return cls(items.name(row), note, guess, items.groups[row], items.splits[row])


class Section(NamedTuple):
    title: str
    cards: Sequence[Card]


class Shortlist:
    """Of however many cards, each section keeps those of the lowest rank. They share a page evenly."""

    def __init__(self, titles: Iterable[str], most: int = MOST_CARDS) -> None:
        self.titles = list(titles)
        self._most = most
        self._added = 0
        self._heaps: list[list[tuple[float, int, Card]]] = [[] for _ in self.titles]

    def add(self, section: int, rank: float, card: Card) -> None:
        heap = self._heaps[section]
        self._added = self._added + 1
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
    sections = list[Section]()
    room = MOST_CARDS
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


class _Table(NamedTuple):
    sets: Sequence[Labelled]
    left_out: dict[str, dict[str, str]]  # the cells of each row that says yes or no
    saved: float  # when; 0 for a folder

    @classmethod
    def read(cls, path: str) -> "_Table":
        listed = listed_in(path, Columns())
        return cls([listed.build()], _choices(listed), os.path.getmtime(path))


def _choices(listed: ImageSetBuilder) -> dict[str, dict[str, str]]:
    """An image that is left out keeps its label, for the day that it is taken back."""
    return {
        name: {LEAVE_OUT: "yes" if is_out else "no"}
        | {role: cell for role, cell in zip(COLUMNS, cells, strict=True) if cell}
        for name, (is_out, cells) in listed.findings.left_out.items()
    }


def _with_plain_tags(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The page knows only one way to write several tags."""
    names, present = tags_of(Column.of(row["label"] for row in rows))
    return [
        row | {"label": row["label"] and (TAG_SEPARATOR.join(compress(names, own)) or NO_TAG)}
        for row, own in zip(rows, present, strict=True)
    ]


@dataclass
class Page:
    title: str
    lines: Sequence[str]
    sections: Sequence[Section]
    earlier: Sequence[Labelled] = ()  # the examples, whose labels Save writes again
    classes: Sequence[str] = ()  # beside those of `earlier`
    side_by_side: bool = False
    own: Labelled | None = None  # the set's own labels, which are shown and not saved
    source: str | None = None  # of the examples
    columns: Columns = field(default_factory=Columns)  # of the source
    has_heat_maps: bool = False
    # How a label is given: one "choice" of the classes, "typed" text, or "toggles" for any of them.
    entry: str = "choice"
    _folder: Path = field(init=False)

    def _path(self, name: str) -> str:
        """From the page's folder, so that it names no more folders than it must."""
        return os.path.relpath(name, self._folder)

    def _group(self, name: str, group: str | None) -> str | None:
        """A file is the group of its tiles and frames anyway, under whichever path it is read."""
        return None if group in (file_and_box(name)[0], file_in(name)) else group

    def _tables(self, cards: list[Card], page: Path) -> tuple[list[_Table], str]:
        """The tables whose labels Save writes, with corrections last, and the name under which it does.

        That name is free, or its table is written again in full. A table of other images stays out of a page
        that will be mailed.
        """
        left_out = {}
        saved = 0.0
        if self.source and is_table(self.source):
            left_out = _choices(listed_in(self.source, self.columns))
            saved = os.path.getmtime(self.source)
        tables = [_Table(self.earlier, left_out, saved)]
        names = (map(each.name, range(len(each))) for each in [*self.earlier, *filter(None, [self.own])])
        ours = _folders(chain((card.name for card in cards), left_out, *names))
        numbered = (f"{page.stem}-labels-{number}.csv" for number in count(2))
        for name in chain([_TABLE, f"{page.stem}-{_TABLE}"], numbered):
            if not os.path.lexists(path := str(self._folder / name)):
                break
            with suppress(UserError):
                beside = _Table.read(path := newest_download(path))
                theirs = _folders(
                    chain(beside.left_out, *(map(each.name, range(len(each))) for each in beside.sets))
                )
                if not theirs or theirs & ours:
                    tables.append(beside)
                    if holds_only_a_pages_columns(path):
                        break
        if name != _TABLE:
            log.info(f"Save would overwrite other data in {_TABLE}, so the page saves {name}. Use that name.")
        return sorted(tables, key=lambda table: table.saved), name

    def _rows(self, tables: list[_Table]) -> list[dict[str, Any]]:
        rows = dict[str, dict[str, Any]]()

        def row_of(name: str) -> dict[str, Any]:
            path = self._path(name)
            return rows.setdefault(path, {"path": path, "label": "", "split": None, "group": None})

        for table in tables:
            for items in table.sets:
                for row in range(len(items) if items.labels.used or table.saved else 0):
                    if _is_text(name := items.name(row)):
                        cells = items.labels[row], items.splits[row], self._group(name, items.groups[row])
                        row_of(name).update(each for each in zip(COLUMNS, cells, strict=True) if each[1])
            for name, choice in table.left_out.items():
                row_of(name).update(choice)
        return list(rows.values())

    def _read(
        self, cards: Iterable[Card], decoding: DecodeOptions, progress: ProgressBar
    ) -> dict[str, list[str]]:
        overlays = {card.name: card.overlay for card in cards}
        pictures_in_all = len(overlays) + sum(map(bool, overlays.values()))
        most_bytes = _BYTES_FOR_PICTURES / min(max(pictures_in_all, 1), MOST_CARDS)
        found = {}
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
        self._folder = out.path.parent.resolve()
        cards = [card for _, own in self.sections for card in own]
        if unnamed := [card.name for card in cards if not _is_text(card.name)]:
            log.warning(f"The page lacks {abbreviate(unnamed)}, because a table cannot hold such a name.")
        read = self._read((card for card in cards if _is_text(card.name)), decoding, progress)
        places = {uri: at for at, uri in enumerate(dict.fromkeys(u for own in read.values() for u in own))}
        tables, table = self._tables(cards, out.path)
        earlier = self._rows(tables)
        own_labels = {}
        if self.own:
            names = map(self.own.name, range(len(self.own)))
            own_labels = {name: self.own.labels[row] for row, name in enumerate(names) if name in read}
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
                "own": own_labels.get(card.name),
                "isLeftOut": card.is_left_out,
                "isOriginal": card.is_original,
                "split": card.split if role_of(card.split or "") else train,
                "group": self._group(card.name, card.group),
                "pictures": [places[uri] for uri in read[card.name]],
            }

        # Save sorts its rows by class, so this order gives each class the key that it had.
        classes = [
            *(row["label"] for row in earlier),
            *self.classes,
            *(self.own.labels.counts() if self.own else ()),
        ]
        if self.entry == "toggles":
            classes = [*tags_of(Column.of(row["label"] for row in earlier)).names, *self.classes]
            earlier = _with_plain_tags(earlier)
        data = {
            "entry": self.entry,
            "table": table,
            # The browser keeps the work under this, for all the pages that save this table.
            "id": digest([str(self._folder), table]),
            # Work that was saved before this time is in `earlier`, or was deleted on purpose.
            "since": 1000 * (tables[-1].saved or time.time()),
            "classes": [name for name in dict.fromkeys(classes) if name and self.entry != "typed"],
            "earlier": earlier,
            "sections": [
                {"title": title, "cards": [described(card) for card in own if read.get(card.name)]}
                for title, own in self.sections
                if own
            ],
            "pictures": list(places),
        }
        text = template("labelling.html.jinja").render(
            title=self.title,
            lines=self.lines,
            side_by_side=self.side_by_side,
            data=data,
            colour_key=self.has_heat_maps
            and data_uri(in_heat_colours(torch.linspace(0, 1, 160).expand(14, -1))),
        )
        out.staged.write_text(text, encoding="utf-8")
