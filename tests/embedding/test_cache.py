import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import tifffile

import dinocli
from dinocli.embedding import cache
from dinocli.embedding.embedder import Embedder
from tests.helpers import run_dino, scene, write_classes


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
    assert b"new" not in Path(os.environ["DINO_CACHE"], "kept.sqlite").read_bytes()


@pytest.mark.parametrize("place", ["off", "file", "damaged"])
def test_without_a_usable_cache_the_answers_are_the_same(
    embedded, images, weights, monkeypatch, caplog, place
):
    wanted = dinocli.predict(images, images, weights)
    Path("file").touch()
    Path("damaged").mkdir()
    Path("damaged/kept.sqlite").write_text("no database" * 100)
    monkeypatch.setenv("DINO_CACHE", place)
    assert embedded(dinocli.predict, images, images, weights) == (wanted, 36)
    assert ("are not kept" in caplog.text) == (place != "off") and not Path("off").exists()


def test_it_keeps_to_its_size(images, weights, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 20_000)
    for size in (16, 24, 32, 16):
        dinocli.select(images, 2, weights, size=size, batch_size=4)
    with closing(sqlite3.connect(Path(os.environ["DINO_CACHE"], "kept.sqlite"))) as database:
        assert 0 < database.execute("SELECT SUM(length(content)) FROM kept").fetchone()[0] <= 20_000


def test_a_change_to_the_second_file_of_an_image_is_seen(embedded, weights):
    planes = "".join(
        f'<TiffData FirstC="{band}" PlaneCount="1">'
        f'<UUID FileName="{band}.ome.tif">urn:uuid:{band}</UUID></TiffData>'
        for band in range(2)
    )
    sizes = 'SizeX="20" SizeY="20" SizeC="2" SizeZ="1" SizeT="1"'
    pixels = f'<Pixels ID="P" DimensionOrder="XYCZT" Type="uint8" {sizes}>{planes}</Pixels>'

    def write(band, seed):
        text = f'<?xml version="1.0"?><OME UUID="urn:uuid:{band}"><Image ID="I">{pixels}</Image></OME>'
        tifffile.imwrite(f"{band}.ome.tif", scene(seed, 20, 20)[..., 0], metadata=None, description=text)

    write(0, 0), write(1, 1)
    assert [embedded(dinocli.select, "0.ome.tif", 1, weights)[1] for _ in range(2)] == [1, 0]
    write(1, 2)
    assert embedded(dinocli.select, "0.ome.tif", 1, weights)[1] == 1


def test_other_code_does_not_take_the_features(images, weights):
    shutil.copytree(Path(dinocli.__file__).parent, "dinocli")  # the working folder comes first in the path
    with open("dinocli/embedding/embedder.py", "a") as file:
        file.write("# changed\n")
    store = Path(os.environ["DINO_CACHE"])
    dinocli.select(images, 2, weights)
    before = sum(each.stat().st_size for each in store.iterdir())
    assert run_dino("select", images, "-n", 2, "-m", weights).returncode == 0
    assert sum(each.stat().st_size for each in store.iterdir()) > 1.5 * before


def test_a_cache_that_fills_up_stops_nothing(images, weights, monkeypatch, caplog):
    connect = sqlite3.connect

    def small(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 6")
        return database

    monkeypatch.setattr(sqlite3, "connect", small)
    assert len(dinocli.select(images, 2, weights)) == 2 and "are not kept" in caplog.text
