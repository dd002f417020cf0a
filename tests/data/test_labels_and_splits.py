"""Labels and splits as people write them."""

import json
import shutil
from pathlib import Path

import pytest

import dinocli
from dinocli.data.finding import find_images, find_training_images
from dinocli.errors import UserError
from tests.helpers import TINY, picture, save, write_classes


def labels_read(*labels):
    rows = [f'{save(picture(row), Path(f"{row}.png"))},"{label}"' for row, label in enumerate(labels)]
    Path("t.csv").write_text("\n".join(["path,label", *rows]), encoding="utf-8")
    found = find_images(["t.csv"]).labels
    return [found[row] for row in range(len(labels))]


@pytest.mark.parametrize(
    "spellings",
    [("blue", "Blue", "blue ", "BLUE"), ("red cell", "red_cell", "Red  Cell"), ("1", "1.0", "01")],
)
def test_spellings_of_a_class_are_merged(spellings, caplog):
    usual = spellings[0]
    assert labels_read(usual, *spellings, "other") == [usual] * (len(spellings) + 1) + ["other"]
    assert f"as `{usual}`" in caplog.text


@pytest.mark.parametrize(
    "classes",
    [("A", "a", "B"), ("AaBb", "aabb", "AABB"), ("1 12", "11 2"), ("-1", "1"), ("?", "!"), ("none", "dent")],
)
def test_classes_that_only_look_like_slips_stay(classes):
    assert labels_read(*classes) == list(classes)


@pytest.mark.parametrize("word", ["N/A", "#N/A", "?", "todo", "NaN", "unlabeled"])
def test_words_for_no_label(word):
    assert labels_read("cat", "dog", word) == ["cat", "dog", None]


def test_folders_are_merged_too_and_matched_between_sets(dino, weights):
    write_classes(Path("train"), 4), write_classes(Path("test"), 2, seed=1)
    clean = dino("knn-eval", "train", "test", "-m", weights, "--json").stdout
    Path("test/blue").rename("test/Blue")
    shutil.copytree(write_classes(Path("more"), 3, seed=2) / "red", "train/todo")
    assert dino("knn-eval", "train", "test", "-m", weights, "--json").stdout == clean


def test_one_file_with_two_labels_is_refused(dino, weights):
    labels_read("cat", "dog", "dog")
    Path("t.csv").write_text(Path("t.csv").read_text() + "\n./0.png,dog")
    assert "both `cat` and `dog`" in dino("knn-eval", "t.csv", "-m", weights, status=2).stderr


NAMES = [f"{colour}/{colour}{number}.png" for colour in ("blue", "red") for number in range(6)]
HELD_OUT = NAMES[::3]
TRAINED = [name for name in NAMES if name not in HELD_OUT]
SIDE_FILES = {
    "paths": {"test.txt": "\n".join(HELD_OUT)},
    "stems and labels": {"lists/val.txt": "\r\n".join(f"{Path(name).stem} 3" for name in HELD_OUT)},
    "both sides": {"train.txt": "\n".join(TRAINED), "test.txt": "\n".join(f"./{name}" for name in HELD_OUT)},
    "numbered": {
        "images.txt": "\n".join(f"{number} {name}" for number, name in enumerate(NAMES, 1)),
        "train_test_split.txt": "\n".join(f"{at} {int(name in TRAINED)}" for at, name in enumerate(NAMES, 1)),
    },
    "json": {"splits.json": json.dumps({"train": TRAINED, "test": HELD_OUT})},
    "table": {"meta.csv": "\n".join(["file,is_test", *(f"{name},{name in HELD_OUT}" for name in NAMES)])},
}


def write_set(files):
    for seed, name in enumerate(NAMES):
        save(picture(seed), Path("d", name))
    for name, text in files.items():
        Path("d", name).parent.mkdir(exist_ok=True)
        Path("d", name).write_text(text)


@pytest.mark.parametrize("kind", SIDE_FILES)
def test_side_files_hold_images_out(kind):
    write_set(SIDE_FILES[kind])
    assert list(find_training_images(["d"]).paths()) == [f"d/{name}" for name in TRAINED]
    assert sorted(find_images(["d"]).splits.counts().values()) == [4, 8]


@pytest.mark.parametrize(
    ("column", "yes", "no"), [("is_test", 1, 0), ("isVal", "yes", ""), ("is_train", False, True)]
)
def test_a_column_of_flags_holds_images_out(column, yes, no):
    write_set(
        {"t.csv": "\n".join([f"path,{column}", *(f"{n},{yes if n in HELD_OUT else no}" for n in NAMES)])}
    )
    assert list(find_training_images(["d/t.csv"]).paths()) == [f"d/{name}" for name in TRAINED]


@pytest.mark.parametrize(
    "files",
    [
        {"train_test_split.txt": "7 1\n" * 12},
        {"test_list.mat": ""},
        {"train.txt": "\n".join(NAMES), "test.txt": "\n".join(HELD_OUT)},
    ],
)
def test_a_split_that_cannot_be_followed_is_refused(files):
    write_set(files)
    with pytest.raises(UserError, match="would be trained on"):
        find_training_images(["d"])


def test_side_files_in_an_archive_hold_images_out():
    write_set(SIDE_FILES["paths"])
    assert len(find_training_images([shutil.make_archive("d", "zip", "d")])) == 8


def test_a_note_that_is_named_test_is_no_split():
    write_set({"test.txt": "The camera was tested on Monday.", "test_0001.json": json.dumps(NAMES[:1])})
    assert len(find_training_images(["d"])) == 12


def test_the_verdict_says_if_scored_images_were_trained_on(dino, images, split_images):
    shutil.copytree(images, "copy")
    assert "36 scored images were also trained on" in " ".join(
        dino("train", TINY, "--data", images, "--eval-data", "copy").stdout.split()
    )
    assert dinocli.train(TINY, split_images, eval_data=images, out="apart")["trained_on"] == 0


def test_a_column_for_each_class_gives_the_labels():
    write_set(
        {
            "t.csv": "\n".join(
                ["filename, red, blue", *(f"{n}, {+('red' in n)}, {+('blue' in n)}" for n in NAMES)]
            )
        }
    )
    assert find_images(["d/t.csv"]).labels.counts() == {"blue": 6, "red": 6}


def test_a_table_beside_the_one_folder_of_its_images():
    save(picture(0), Path("set/images/a.png"))
    Path("set/t.csv").write_text("filename,label\na.png,x")
    assert list(find_images(["set/t.csv"]).paths()) == ["set/images/a.png"]
    shutil.copytree("set/images", "set/thumbnails")
    with pytest.raises(UserError, match="any of"):
        find_images(["set/t.csv"])
