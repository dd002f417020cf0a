import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import webdataset

import dinocli
from dinocli.data.finding import find_images
from dinocli.data.loader import ImageOrder
from dinocli.data.shards import GROUP_WINDOW
from dinocli.errors import UserError
from tests.helpers import TINY, picture, random_model
from tests.support.runs import crash_at, outcome, start

NAMES = ["blue", "green", "red"]


def test_hard_links_in_a_tar_are_images(images):
    shutil.copytree(images / "red", "d/red")
    Path("d/blue").mkdir()
    first = min(Path("d/red").iterdir())
    Path("d/blue/link.png").hardlink_to(first)
    with tarfile.open(shutil.make_archive("d", "tar", "d")) as archive:
        assert any(member.islnk() for member in archive)
    found = find_images(["d.tar"])
    assert found.labels.counts() == {"blue": 1, "red": 12}
    assert found.open(0).read() == found.open(1).read() == first.read_bytes()


def write_parquet(folder, target):
    files = sorted(folder.rglob("*.png"))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "label": [file.parent.name for file in files],
    }
    datasets.Dataset.from_dict(columns, features).to_parquet(target, batch_size=2)


@pytest.fixture
def shards(images):
    Path("tars").mkdir()
    with webdataset.ShardWriter("tars/%03d.tar", maxcount=10, verbose=0) as writer:
        for index, file in enumerate(sorted(images.rglob("*.png"))):
            writer.write(
                {
                    "__key__": f"{'long' * 30}/{99 - index}",
                    "png": file.read_bytes(),
                    "cls": NAMES.index(file.parent.name),
                    "json": {},
                }
            )
    write_parquet(images, "a.parquet")
    shutil.make_archive("plain", "tar", images)


@pytest.mark.parametrize("source", ["tars/{000..003}.tar", "tars/*.tar", "tars", "a.parquet", "plain.tar"])
def test_shards_give_the_folders_embeddings(images, shards, source):
    loose, packed = (
        dinocli.embed(name, random_model(), workers=2, batch_size=8) for name in (images, source)
    )
    np.testing.assert_array_equal(packed.embeddings, loose.embeddings)
    assert packed.labels == (
        [str(NAMES.index(label)) for label in loose.labels] if "tars" in source else loose.labels
    )


@pytest.mark.parametrize("source", ["tars", "a.parquet"])
def test_a_run_on_shards_resumes_exactly(shards, source):
    settings = ["train.checkpoint_every=2"]
    start(source, settings, "unbroken").train()
    crash_at(3, source, settings)
    assert start(source, settings).train()["resumed_from"] == 2 and outcome("runs/tiny") == outcome(
        "unbroken"
    )


def test_shards_names_give_splits(dino, split_images, weights):
    for split in ("train", "test"):
        write_parquet(split_images / split, f"{split}-00000-of-00001.parquet")
    packed, loose = (
        json.loads(dino("knn-eval", name, "-m", weights, "--json").stdout) for name in (".", split_images)
    )
    assert (
        packed == loose
        and json.loads(dino("train", TINY, "--data", ".", "--dry-run", "--json").stdout)["images"] == 30
    )


def test_parquet_is_shuffled_within_windows_of_row_groups():
    blocks = np.arange(2000) // 10
    order = ImageOrder(0, 2000, 2000, blocks).batch(0)
    assert sorted(order) == list(range(2000))
    windows = blocks[order[: 12 * 10 * GROUP_WINDOW]].reshape(12, -1)
    assert all(
        len(set(window)) == GROUP_WINDOW and len(set(window[:20])) > 5 and np.ptp(window) > 50
        for window in windows
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tars/{000..004}.tar", "no file or folder tars/004.tar"),
        ("{0..99999999}.tar", "1,000,000"),
        ("cut.tar", "Cannot read"),
        ("cut.parquet", "Cannot read"),
    ],
)
def test_missing_and_damaged_shards_are_named(shards, source, message):
    Path("cut.tar").write_bytes(Path("tars/000.tar").read_bytes()[:1800])
    Path("cut.parquet").write_bytes(Path("a.parquet").read_bytes()[:-20])
    with pytest.raises(UserError, match=message):
        find_images([source])


def test_an_empty_archive_beside_a_full_one_is_refused():
    picture(0).save("a.png")
    for name, members in {"full.zip": ["a.png"], "empty.zip": []}.items():
        with zipfile.ZipFile(name, "w") as archive:
            for member in members:
                archive.write(member)
    with pytest.raises(UserError, match=r"no images in empty\.zip"):
        find_images(["full.zip", "empty.zip"])
