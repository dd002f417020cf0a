"""Sets laid out as they are downloaded."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from dinocli.data.finding import find_images, find_training_images
from dinocli.errors import UserError
from tests.helpers import TINY, json_lines, picture, write_classes
from tests.support.listing import rows, touch

TRAINED, TESTED = ("cat", "train"), ("cat", "test")
# Each path's label and split, or None if it is no image of the set. `cat` has a twin, `dog`.
LAYOUTS = {
    "spelled out": {"training/cat/1.jpg": ("cat", "training"), "testing/cat/2.jpg": ("cat", "testing")},
    "doubled": {
        "seg_train/seg_train/cat/1.jpg": TRAINED,
        "seg_test/seg_test/cat/2.jpg": TESTED,
        "seg_pred/seg_pred/3.jpg": (None, "seg_pred"),
    },
    "wrapped": {"archive/data/train/cat/1.jpg": TRAINED, "archive/data/test/cat/2.jpg": TESTED},
    "wrapped classes": {"archive/images/cat/1.jpg": ("cat", None), "preview.jpg": (None, None)},
    "unlabelled": {"train/cat/1.jpg": TRAINED, "test/cat/2.jpg": TESTED, "unlabeled/3.jpg": (None, None)},
    "a third folder": {"train/cat/1.jpg": TRAINED, "test/cat/2.jpg": TESTED, "misc/3.jpg": (None, "misc")},
    "with years": {"train2017/1.jpg": (None, "train"), "val2017/2.jpg": (None, "val")},
    "with suffixes": {"Train Set/cat/1.jpg": TRAINED, "TestData/cat/2.jpg": TESTED},
    "images inside": {"train/images/cat/1.jpg": TRAINED, "test/images/2.jpg": (None, "test")},
    "classes first": {"cat/train/1.jpg": TRAINED, "cat/test/2.jpg": TESTED},
    "two editions": {
        "small/x/Training/cat/1.jpg": ("small", "training"),
        "small/x/Test/cat/2.jpg": ("small", "test"),
        "full/Training/cat/3.jpg": ("full", "training"),
        "full/Test/cat/4.jpg": ("full", "test"),
    },
    "a nested copy": {"train/cat/1.jpg": TRAINED, "test/cat/2.jpg": TESTED, "x/test/cat/2.jpg": (None, "x")},
    "one heap": {"VOC/2012/JPEGImages/1.jpg": (None, None), "VOC/2012/SegmentationClass/1.png": None},
    "no splits": {"bullet_train/1.jpg": ("bullet_train", None), "test_tube/2.jpg": ("test_tube", None)},
    "valid is a class": {"valid/1.jpg": ("valid", None), "invalid/2.jpg": ("invalid", None)},
    "masks are a class": {"with_mask/1.jpg": ("with_mask", None), "no_mask/2.jpg": ("no_mask", None)},
    "masks": {"images/cat/1.jpg": ("cat", None), "masks/cat/1.png": None},
    "masks in splits": {
        "train/images/1.jpg": (None, "train"),
        "train/masks/1.png": None,
        "test/images/2.jpg": (None, "test"),
        "test/masks/2.png": None,
    },
    "masks beside splits": {
        "train/good/1.png": ("good", "train"),
        "test/good/2.png": ("good", "test"),
        "test/crack/3.png": ("crack", "test"),
        "ground_truth/crack/3_mask.png": None,
    },
    "masks beside files": {"cat/a (1).png": ("cat", None), "cat/a (1)_mask.png": None},
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_real_classes(name, packed, caplog):
    twins = {
        path.replace("cat", "dog"): place and (place[0] and place[0].replace("cat", "dog"), place[1])
        for path, place in LAYOUTS[name].items()
    }
    expected = LAYOUTS[name] | twins
    touch(*(f"d/{path}" for path in expected))
    source = shutil.make_archive("d", "zip", ".", "d") if packed else "d"
    found = {path.rpartition("d.zip/")[2][2:]: (label, split) for path, label, split, _ in rows(source)}
    assert found == {path: place for path, place in expected.items() if place}
    assert ("Left out" in caplog.text) == (None in expected.values())


def test_training_takes_train_and_unlabelled_images_alone():
    touch(
        "d/training/a/1.jpg", "d/training/b/2.jpg", "d/testing/a/3.jpg", "d/unlabeled/4.jpg", "d/misc/5.jpg"
    )
    assert [path[-5] for path in find_training_images(["d"]).paths()] == ["1", "2", "4"]


def test_one_line_says_how_a_set_was_understood(dino, weights):
    write_classes(Path("d/set/training"), 4), write_classes(Path("d/set/testing"), 2, seed=1)
    result = dino("knn-eval", "d", "-m", weights, "-k", 3, "--json")
    assert result.stderr.splitlines()[0] == (
        "d: 18 images (testing 6, training 12), 3 classes (blue 6, green 6, red 6)."
    )
    assert [json.loads(result.stdout)[key] for key in ("references", "queries", "classes")] == [12, 6, 3]


@pytest.mark.parametrize("command", ["knn-eval", "linear-eval"])
@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a/1.jpg", "a/2.jpg"], "one class, a"),
        (["train/good/1.jpg", "test/good/2.jpg", "test/bad/3.jpg"], "one class, good"),
        (["train/1.jpg", "test/2.jpg", "misc/3.jpg"], "which name splits"),
    ],
)
def test_a_set_that_cannot_be_scored_is_refused(dino, command, paths, message):
    touch(*(f"d/{path}" for path in paths))
    assert message in dino(command, "d", status=2).stderr


@pytest.mark.parametrize("middle", ["", "train/"])
def test_classes_that_may_lie_deeper_draw_a_warning(caplog, middle):
    touch(*(f"d/{kind}/{middle}{label}/1.jpg" for kind in ("colour", "grey") for label in "ab"))
    touch(*(f"d/{kind}/test/a/1.jpg" for kind in ("colour", "grey") if middle))
    find_images(["d"])
    assert "further down (a, b) are the classes, give d/colour or" in caplog.text


@pytest.mark.parametrize("name", ["pca.png", "red/mine.jpg", "try 2.webp"])
def test_our_own_pictures_are_no_inputs(dino, weights, name):
    write_classes(Path("d"), 2)
    for _ in range(2):
        dino("visualize", "pca", "d", "-m", weights, "-o", f"d/{name}", "--overwrite")
    assert len(find_images(["d"])) == 6


def png(seed):
    content = io.BytesIO()
    picture(seed).save(content, "PNG")
    return content.getvalue()


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def write_parquet(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    datasets.Dataset.from_dict({name: each for name, (_, each) in columns.items()}, features).to_parquet(path)


def image_column(*seeds):
    return datasets.Image(), [{"bytes": png(seed), "path": None} for seed in seeds]


@pytest.mark.parametrize("source", ["set", "set/*/0.*"])
@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_shards_folder_names_its_split(kind, source):
    for split in ("train", "test"):
        if kind == "tar":
            write_tar(f"set/{split}/0.tar", {"0.png": png(0), "0.cls": b"1"})
        else:
            write_parquet(f"set/{split}/0.parquet", image=image_column(0))
    (path,) = find_training_images([source]).paths()
    assert path.startswith("set/train/0.")


@pytest.mark.parametrize("table", ["00000.parquet", "metadata.parquet"])
def test_tables_of_metadata_beside_tars_are_passed_over(table):
    write_tar("set/00000.tar", {"000.jpg": png(0), "000.json": b"{}", "001.jpg": png(1)})
    pyarrow.parquet.write_table(pyarrow.table({"url": ["a", "b"]}), f"set/{table}")
    assert [row[0] for row in rows("set")] == ["set/00000.tar/000.jpg", "set/00000.tar/001.jpg"]


@pytest.mark.parametrize("length", [1024, 1100])
def test_a_tar_cut_between_members_is_refused(length):
    write_tar("a.tar", {"0.png": b"x", "1.png": b"y"})
    Path("a.tar").write_bytes(Path("a.tar").read_bytes()[:length])
    with pytest.raises(UserError, match="cut off"):
        rows("a.tar")


def test_a_compressed_tar_gets_the_command_that_unpacks_it():
    touch("my set.tar.gz")
    with pytest.raises(UserError, match=r"tar -xf 'my set\.tar\.gz'"):
        rows("my set.tar.gz")


def test_views_of_one_sample_never_vote_for_each_other(dino, weights):
    members = {}
    for key in range(2):
        members |= {f"{key}.{view}.png": png([key, at]) for at, view in enumerate(("left", "right", "mask"))}
        members[f"{key}.cls"] = b"%d" % key
    write_tar("a.tar", members)
    errors = dino("knn-eval", "a.tar", "-m", weights, status=2).stderr
    assert "4 images" in errors and "own class outside its group" in errors


def test_roboflows_copies_of_a_picture_are_one_group():
    touch(*(f"d/a/{name}_jpg.rf.{digit * 32}.jpg" for name, digit in ("x1", "x2", "y3")))
    assert [row[3] for row in rows("d")] == ["x_jpg", "x_jpg", "y_jpg"]


@pytest.mark.parametrize(("images", "labels"), [("img", "fine_label"), ("photo", "labels"), ("jpg", "kind")])
def test_parquet_columns_come_from_the_files_features(images, labels):
    extra = {"coarse_label": (datasets.ClassLabel(names=["pet"]), [0] * 3)} if images == "img" else {}
    named = datasets.ClassLabel(names=["cat", "dog"]), [1, 0, -1]
    write_parquet("a.parquet", **extra, **{images: image_column(0, 1, 2), labels: named})
    assert [row[1] for row in rows("a.parquet")] == ["dog", "cat", None]
    assert find_images(["a.parquet"]).open(1).read() == png(1)


def test_a_column_of_masks_is_no_label_and_can_be_chosen(dino, weights):
    write_parquet("a.parquet", label=image_column(0), image=image_column(1))
    write_parquet("b.parquet", image=image_column(0))
    assert rows("a.parquet")[0][1] is None and find_images(["a.parquet"]).open(0).read() == png(1)
    chosen, plain = (
        json_lines(dino("embed", *words, "-m", weights).stdout)[0]["embedding"]
        for words in (["a.parquet", "--path-column", "label"], ["b.parquet"])
    )
    assert chosen == plain


@pytest.mark.parametrize(
    "header",
    [
        "file_name,label,split",
        "Filename,Class,subset",
        "image,labels,data set",
        "My labels\nExported 1 May, by hand\n\npath,label,split",
        "Image\npath,label,split",
        "sep=,\npath,label,Usage",
    ],
)
def test_a_table_with_other_names_or_a_title(header):
    Path("t.csv").write_text(f"{header}\na.jpg,x,train\nb.jpg,y,test\n")
    assert rows("t.csv") == [("a.jpg", "x", "train", None), ("b.jpg", "y", "test", None)]


@pytest.fixture
def table(images):
    paths = sorted(images.rglob("*.png"))
    lines = [f"{path},{path.parent.name},p{row // 2}" for row, path in enumerate(paths)]
    Path("t.csv").write_text("\n".join(["scan,dx,patient_id", *lines]))


def test_columns_can_be_named(dino, weights, table):
    named = ["t.csv", "-m", weights, "--path-column", "scan", "--label-column", "dx", "--json"]
    assert "--path-column" in dino("knn-eval", "t.csv", status=2).stderr
    assert "--label-column" in dino("knn-eval", *named[:5], status=2).stderr
    assert "`patient_id` is the group" in dino("knn-eval", *named).stderr
    result = json.loads(dino("knn-eval", *named, "--group-column", "patient_id").stdout)
    assert result["groups"] and result["classes"] == 3
    assert "no column `site`" in dino("knn-eval", *named, "--group-column", "site", status=2).stderr


def test_a_run_takes_named_columns_and_they_are_never_ignored(dino, weights, images, table):
    named = ["--path-column", "scan", "--label-column", "dx"]
    result = dino("train", TINY, "--data", "t.csv", "--eval-data", "t.csv", *named, "--json")
    assert set(json.loads(result.stdout)["classes"]) == {"red", "green", "blue"}
    for command in (["embed", images, "-m", weights], ["train", TINY, "--data", "t.csv", "-o", "other"]):
        assert "would apply to a table" in dino(*command, *named, status=2).stderr


@pytest.mark.parametrize(("split", "status", "message"), [("trian", 2, "`trian`"), ("", 0, "in no split")])
def test_rows_outside_the_splits_are_named(dino, weights, images, split, status, message):
    paths = sorted(images.rglob("*.png"))
    splits = [split, *["train", "test"] * 18]
    lines = [f"{path},{path.parent.name},{each}" for path, each in zip(paths, splits, strict=False)]
    Path("t.csv").write_text("\n".join(["path,label,split", *lines]))
    assert message in dino("knn-eval", "t.csv", "-m", weights, "-q", status=status).stderr
    dino("train", TINY, "--data", "t.csv", "--dry-run", status=status)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["CXR_png/1.png", "ManualMask/left/1.png"], "may hold masks (ManualMask)"),
        (["images_part_1/1.jpg", "images_part_2/2.jpg"], "only parts of a download"),
        (["images_001/images/1.png", "images_002/images/2.png"], "only parts of a download"),
        (["benign/SOB/p1/1.png", "benign/SOB/p2/1.png", "malignant/SOB/p3/1.png"], "`group` column"),
    ],
)
def test_folders_that_may_be_no_classes_draw_a_warning(caplog, paths, message):
    touch(*(f"d/{path}" for path in paths))
    find_images(["d"])
    assert message in caplog.text


def test_a_table_of_ids_names_the_cause():
    Path("t.csv").write_text("image,label\nISIC_001,nv")
    with pytest.raises(UserError, match="holds IDs"):
        rows("t.csv")


def test_a_list_of_ids_names_the_cause():
    Path("train.txt").write_text("apple_pie/1005649\napple_pie/1014775\n")
    with pytest.raises(UserError, match="the first is `apple_pie/1005649`"):
        rows("train.txt")


def test_a_table_of_bare_names_says_where_paths_start(dino, weights):
    Path("t.csv").write_text("path,label\n1.png,a\n2.png,b\n")
    assert "start at that file's folder" in dino("knn-eval", "t.csv", "-m", weights, status=2).stderr


def test_a_split_without_labels_is_named(dino, weights):
    write_classes(Path("d/train"), 2), write_classes(Path("d/x"), 2)
    Path("d/x/red").rename("d/val"), shutil.rmtree("d/x")
    assert "no label (val 2)" in dino("knn-eval", "d", "-m", weights, "-q").stderr
