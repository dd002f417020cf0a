import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import dinocli
from dinocli.embedding import cache
from dinocli.embedding.embedder import Embedder
from tests.helpers import write_classes


@pytest.fixture
def embedded(monkeypatch):
    """Runs a function, and says how many images it embedded."""
    sizes, plain = [], Embedder.start
    monkeypatch.setattr(
        Embedder, "start", lambda self, pixels, read: sizes.append(len(pixels)) or plain(self, pixels, read)
    )

    def count(function, *arguments, **options):
        sizes.clear()
        return function(*arguments, **options), sum(sizes)

    return count


def test_each_image_is_embedded_once_until_it_or_an_option_changes(embedded, images, weights):
    write_classes(Path("new"), 3, seed=9)
    assert embedded(dinocli.select, "new", 2, weights)[1] == 9
    first, count = embedded(dinocli.predict, "new", images, weights)
    assert count == 36 and embedded(dinocli.predict, "new", images, weights) == (first, 0)
    assert embedded(dinocli.audit, "new", weights)[1] == 0
    before = os.stat("new/blue/00.png")
    shutil.copyfile("new/red/00.png", "new/blue/00.png")
    os.utime("new/blue/00.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    changed, count = embedded(dinocli.predict, "new", images, weights)
    assert (changed["predictions"][0]["label"], count) == ("red", 1)
    assert embedded(dinocli.select, "new", 2, weights, size=32)[1] == 9
    assert b"new" not in Path(os.environ["DINO_CACHE"], "features.sqlite").read_bytes()


@pytest.mark.parametrize("place", ["off", "file", "damaged"])
def test_without_a_usable_cache_the_answers_are_the_same(
    embedded, images, weights, monkeypatch, caplog, place
):
    wanted = dinocli.predict(images, images, weights)
    Path("file").touch()
    Path("damaged").mkdir()
    Path("damaged/features.sqlite").write_text("no database" * 100)
    monkeypatch.setenv("DINO_CACHE", place)
    assert embedded(dinocli.predict, images, images, weights) == (wanted, 36)
    assert ("are not kept" in caplog.text) == (place != "off") and not Path("off").exists()


def test_it_keeps_to_its_size(images, weights, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 20_000)
    for size in (16, 24, 32, 16):
        dinocli.select(images, 2, weights, size=size, batch_size=4)
    with closing(sqlite3.connect(Path(os.environ["DINO_CACHE"], "features.sqlite"))) as database:
        assert 0 < database.execute("SELECT SUM(length(vector)) FROM features").fetchone()[0] <= 20_000
