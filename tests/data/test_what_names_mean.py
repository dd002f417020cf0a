"""Labels mean what they say, masks are no images, and the frames of a recording stay together."""

from pathlib import Path

import pytest

import dinocli
from dinocli.data.finding import find_images, find_normal_images
from dinocli.errors import UserError
from dinocli.options import Columns
from tests.helpers import write_classes
from tests.support.listing import rows, touch


def table_of(labels, paths=None):
    paths = paths or [f"{number}.png" for number in range(len(labels))]
    lines = [f'{path},"{label}"' for path, label in zip(paths, labels, strict=True)]
    Path("t.csv").write_text("\n".join(["path,label", *lines]))
    return "t.csv"


@pytest.mark.parametrize("names", [["het", "null", "wt"], ["sorted", "unsorted"], ["EU", "NA"]])
def test_a_folder_is_a_class_though_its_name_could_mean_no_label(names):
    touch(*(f"d/{name}/a.png" for name in names))
    assert [label for _, label, _, _ in rows("d")] == names


def test_spellings_with_a_single_letter_are_one_class():
    assert len(find_images([table_of(["T cell", "Tcell", "T_cell", "B cell"])]).labels.counts()) == 2


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([f"{number / 7:.2f}" for number in range(12)], "numbers"),
        (["crack", "rust", "crack|rust"] * 4, "tags"),
        (["crack", "rust", "crack, rust"] * 4, "tags"),
    ],
)
def test_quantities_and_tags_are_not_learned_as_classes(weights, labels, task):
    table = table_of(labels, sorted(write_classes(Path("d"), 4).rglob("*.png")))
    assert dinocli.predict("d", table, weights)["task"] == task


def test_an_image_with_no_label_is_not_normal():
    assert list(find_normal_images(table_of(["good", "", "good"]), Columns()).paths()) == ["0.png", "2.png"]
    with pytest.raises(UserError, match="none labelled good"):
        find_normal_images(table_of(["faulty", "", ""]), Columns())


@pytest.mark.parametrize(
    "ending", ["_masks.tif", "_cp_masks.png", "_Simple Segmentation.png", "_Labels.tif", "_flows.tif"]
)
def test_what_cellpose_and_ilastik_write_is_no_image(ending):
    touch("d/a.png", "d/b.png", f"d/a{ending}")
    assert [Path(path).name for path, *_ in rows("d")] == ["a.png", "b.png"]


def test_the_frames_of_a_recording_are_a_group():
    touch(*(f"d/{'ab'[clip % 2]}/recording{clip}_frame{frame}.jpg" for clip in range(4) for frame in (1, 2)))
    assert [group for *_, group in rows("d")] == [f"recording{clip}" for clip in "00221133"]


def test_a_flat_val_folder_takes_its_labels_from_its_list():
    touch("d/train/n01/a.png", "d/train/n02/b.png", "d/val/images/x.png", "d/val/images/y.png")
    Path("d/val/val_annotations.txt").write_text("x.png\tn02\t0\t0\t63\t63\ny.png\tn01\t0\t0\t63\t63\n")
    assert [row[1:3] for row in rows("d")[2:]] == [("n02", "val"), ("n01", "val")]
