import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import dinocli
from dinocli.evaluation.flaws import off_topic
from dinocli.tasks import example_features
from tests.helpers import COLOURS, picture, save
from tests.support.blobs import blobs


def grainy(seed, colour):
    grain = np.random.default_rng(seed).integers(-20, 20, (48, 48, 1))
    return Image.fromarray(
        (np.asarray(picture(seed, (48, 48), colour)) + grain).clip(0, 255).astype(np.uint8)
    )


@pytest.fixture
def flawed():
    """Writes d/, and returns what is wrong with it."""
    for number, (name, colour) in enumerate(COLOURS.items()):
        for index in range(14):
            save(
                grainy([number, index], colour),
                Path(f"d/{'test' if index < 2 else 'train'}/{name}/{index}.png"),
            )
    Path("d/train/red/cut.png").write_bytes(Path("d/train/red/2.png").read_bytes()[:40])
    save(Image.open("d/train/red/3.png").rotate(90), Path("d/train/red/turned.jpg"), quality=90)
    shutil.copy("d/test/blue/0.png", "d/train/blue/a-leak.png")
    noise = np.random.default_rng(0).integers(250, 256, (48, 48), np.uint8)
    save(Image.fromarray(noise), Path("d/train/green/white.png"))
    save(grainy(7, COLOURS["green"]).filter(ImageFilter.GaussianBlur(2)), Path("d/train/green/soft.png"))
    save(grainy(8, COLOURS["blue"]), Path("d/train/red/blue.png"))
    return {
        "cut.png": "unreadable",
        "turned.jpg": "copy",
        "a-leak.png": "copy across splits",
        "white.png": "blank",
        "soft.png": "blurred",
        "blue.png": "wrong label",
    }


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_it_names_each_flaw_and_lists_the_rest_as_a_set(dino, weights, flawed):
    before = {path: path.read_bytes() for path in Path("d").rglob("*.*")}
    summary = json.loads(dino("audit", "d", "-m", weights, "--json").stdout)
    no_flaw = "", "off-topic"  # an untrained network knows no topics
    rows = {Path(row["path"]).name: row for row in read_rows("audit.csv") if row["findings"] not in no_flaw}
    assert {name: row["findings"] for name, row in rows.items()} == flawed
    assert (rows["a-leak.png"]["copy_of"], rows["blue.png"]["likelier_label"]) == (
        "d/test/blue/0.png",
        "blue",
    )
    assert (summary["images"], summary["kept"], summary["findings"]["copy"]) == (48, 44, 1)
    assert {path: path.read_bytes() for path in Path("d").rglob("*.*")} == before
    again = dinocli.audit("keep.csv", weights)
    assert again["kept"] == again["images"] == 44
    assert dinocli.knn_eval("keep.csv", models=weights)["queries"] == 6


def test_junk_from_a_page_is_left_out_and_its_corrections_are_kept(weights, flawed):
    Path("labels.csv").write_text("path,label\nd/train/green/soft.png,junk\nd/train/red/blue.png,blue\n")
    found = dinocli.audit("d", weights, examples="labels.csv", keep="lists/keep.csv")["findings"]
    kept = {Path("lists", row["path"]).resolve(strict=True).name: row for row in read_rows("lists/keep.csv")}
    assert (found["junk"], found["blurred"], found["wrong label"]) == (1, 0, 0)
    assert "soft.png" not in kept and kept["blue.png"]["label"] == "blue"


def test_labels_beyond_the_sample_are_checked_too(weights, flawed, monkeypatch):
    monkeypatch.setattr(example_features, "MOST_EXAMPLES", 2)
    monkeypatch.setattr(example_features, "_KEPT_OF_A_CLASS", 6)
    rows = dinocli.audit("d", weights)["rows"]
    assert Path(max(rows, key=lambda row: row["label_doubt"] or 0)["path"]).name == "blue.png"
    assert all(row["label_doubt"] is not None for row in rows if row["keep"])


def test_a_copy_under_another_label_is_named_so(weights, flawed):
    shutil.copy("d/train/red/4.png", "d/train/blue/four.png")
    assert dinocli.audit("d", weights)["findings"]["copy with another label"] == 1


def test_strays_are_found_even_if_they_come_in_numbers():
    vectors = np.concatenate([blobs(100, 0.5, 1)[0], -blobs(20, 0.01, 2, classes=1)[0]])
    assert np.flatnonzero(off_topic(vectors, np.arange(420))[1]).tolist() == list(range(400, 420))


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (30, 30)])
def test_a_set_that_is_tiny_or_all_blank_or_mostly_broken_is_still_judged(weights, size):
    save(Image.new("RGB", size, "teal"), Path("d/even.png"))
    for index in range(12):
        Path(f"d/{index}.png").touch()
    with pytest.raises(dinocli.DinoError, match="max-bad-share"):
        dinocli.audit("d", weights, max_bad_share=0.1)
    summary = dinocli.audit("d", weights, keep="keep.csv", page="audit.html")
    assert (summary["kept"], summary["findings"]["blank"], summary["findings"]["unreadable"]) == (0, 1, 12)


def test_mistakes_are_named(dino, images, weights):
    dino("embed", images, "-m", weights, "-o", "e.npz")
    Path("other.csv").write_text(f"path,label\n{save(picture(0), Path('x.png'))},junk\n")
    for arguments, message in [
        (("e.npz",), "needs the images"),
        ((images, "--keep", "k.txt"), "ends in .csv"),
        ((images, "--keep", "a.csv", "-o", "a.csv"), "name one file"),
        (("other.csv", "--keep", "other.csv", "--overwrite"), "never replaced"),
        ((images, "--examples", "other.csv"), "names none"),
        ((images, "--page", "page.txt"), "ends in .html"),
    ]:
        assert message in dino("audit", *arguments, "-m", weights, status=2).stderr


def test_a_part_with_a_spot_is_no_copy_of_the_part_without(weights):
    for seed in range(12):
        save(picture(seed, (256, 256)), Path(f"d/{seed:02}.png"))
    spotted = picture(0, (256, 256))
    spotted.paste("black", (100, 100, 103, 103))
    save(spotted, Path("d/spotted.png"))
    save(picture(1, (256, 256)).resize((160, 160)).rotate(90), Path("d/turned.jpg"), quality=80)
    rows = [row for row in dinocli.audit("d", weights)["rows"] if row["copy_of"]]
    found = {row["findings"].split(";")[0]: (row["keep"], {row["path"], row["copy_of"]}) for row in rows}
    assert found == {
        "near copy": (True, {"d/00.png", "d/spotted.png"}),
        "copy": (False, {"d/01.png", "d/turned.jpg"}),
    }
