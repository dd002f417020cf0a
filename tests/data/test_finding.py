import os
import shutil
from pathlib import Path

import pytest

from dinocli.data.finding import find_images, find_training_images
from dinocli.errors import UserError
from tests.support.listing import rows, touch


def test_a_folder_is_sorted_and_labelled_by_its_first_level(caplog):
    names = ["d/a-b/1.JPEG", "d/a.png", "d/a/deep/2.Png", "d/b/10.jpg", "d/b/9.webp"]
    touch(*names, "d/notes.txt", "d/b/raw.cr2")
    assert [row[:2] for row in rows("d")] == list(
        zip(sorted(names), ["a-b", None, "a", "b", "b"], strict=True)
    )
    assert "Passed over 2 files" in caplog.text


def test_splits_put_labels_one_level_down_and_training_uses_train_alone(caplog):
    touch("d/Train/cat/1.jpg", "d/val/cat/2.jpg", "d/test/3.jpg", "d/docs/readme.md")
    assert [row[1:3] for row in rows("d")] == [("cat", "train"), (None, "test"), ("cat", "val")]
    assert list(find_training_images(["d"]).paths()) == ["d/Train/cat/1.jpg"]
    assert "train split alone" in caplog.text


def test_a_class_named_train_is_no_split():
    touch("d/train/1.jpg", "d/bus/2.jpg", "d/test/3.jpg")
    assert [row[1:3] for row in rows("d")] == [("bus", None), ("test", None), ("train", None)]


def test_clutter_and_our_own_runs_are_neither_images_nor_classes():
    touch("d/cat/1.jpg", "d/.DS_Store", "d/cat/._1.jpg", "d/__MACOSX/cat/1.jpg", "d/.ipynb_checkpoints/1.jpg")
    touch("d/runs/x/dino-run.json", "d/runs/x/pca.png")
    assert rows("d") == [("d/cat/1.jpg", "cat", None, None)]


def test_links_are_followed_and_loops_end():
    touch("d/cat/1.jpg", "elsewhere/2.jpg")
    for link, target in {"d/dog": "../elsewhere", "d/cat/up": "..", "d/self": "self"}.items():
        os.symlink(target, link)
    assert [row[0] for row in rows("d")] == ["d/cat/1.jpg", "d/dog/2.jpg"]


@pytest.mark.parametrize("with_top_folder", [False, True])
def test_a_zip_reads_as_the_folder_did(split_images, with_top_folder):
    inside = (split_images.parent, split_images.name) if with_top_folder else (split_images, ".")
    archive = shutil.make_archive("images", "zip", *inside)
    assert [row[1:] for row in rows(archive)] == [row[1:] for row in rows(str(split_images))]
    with find_images([archive]).open(7) as packed, find_images([str(split_images)]).open(7) as loose:
        assert packed.read() == loose.read()


@pytest.mark.parametrize("text", ["b.jpg\nsub/a b.jpg\n", '\ufeffb.jpg \r\n\r\n"sub\\a b.jpg"'])
def test_a_list_keeps_its_order_and_starts_at_its_own_folder(text):
    touch("d/b.jpg", "d/sub/a b.jpg")
    Path("d/list.txt").write_bytes(text.encode())
    assert [row[0] for row in rows("d/list.txt")] == ["d/b.jpg", "d/sub/a b.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        'path,label,split,group\nb.jpg,007,train,p1\n"a,1.jpg",no,test,\n',
        '\ufeff\r\nLabel; Path ;SPLIT;Group;note\r\n007;b.jpg;Train;p1;x\r\n;;;;\r\n"no";a,1.jpg;test\r\n',
        "path\tlabel\tsplit\tgroup\nb.jpg\t007\ttrain\tp1\na,1.jpg\tno\ttest\t",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text):
    Path("t.csv").write_bytes(text.encode())
    assert rows("t.csv") == [("b.jpg", "007", "train", "p1"), ("a,1.jpg", "no", "test", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"scan,label\na.jpg,x\n", "no `path` column, only: scan, label"),
        (b"path,label\na.jpg,x\n,y\n", "line 3: the path is missing"),
        (b"path,label\na.jpg,x,y\n", "line 2: there are more cells"),
        (b'path,label\n"a.jpg,x\nb.jpg,y\n', "not a valid table"),
        (b"path,label,Label\n", "two `label` columns"),
        ("path\né.jpg\n".encode("utf-16"), "not UTF-8"),
        (b"path\n", "no images in t.csv"),
    ],
)
def test_a_bad_table_names_the_cause(content, message):
    Path("t.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        rows("t.csv")


@pytest.mark.parametrize(
    ("source", "message"),
    [("typo", "no file or folder typo"), ("d", "no images in d"), ("d/x.doc", "Cannot take images")],
)
def test_a_source_without_images_is_refused(source, message):
    touch("d/x.doc")
    with pytest.raises(UserError, match=message):
        rows(source)


def test_two_encodings_of_an_accent_are_one_name():
    Path("t.csv").write_text("path,label\na.jpg,cafe\u0301\nb.jpg,caf\u00e9\nc.jpg,tea", encoding="utf-8")
    assert find_images(["t.csv"]).labels.codes.tolist() == [0, 0, 1]
