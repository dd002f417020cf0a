import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import dinocli
from dinocli.reports.labelling import Card, Shortlist
from tests.helpers import RAMP, dicom, save, scene, write_classes
from tests.support.pages import Person, cards_of, data_of
from tests.support.plates import write_plates
from tests.support.tables import write_numbers, write_tags

HOSTILE_FILE, HOSTILE_CLASS = "=<img src=x onerror=alert(1)>, é.png", '=</script>"a,b"'


def test_two_rounds_and_a_correction_in_a_browser(browser, weights):
    write_classes(Path("d"), 3)
    shutil.move("d/red/00.png", HOSTILE_FILE)
    sources = [HOSTILE_FILE, "d/red"]
    dinocli.select(sources, 3, weights, page="one.html")
    person = Person(browser, "one.html")
    figures = person.all("#sections figure")
    assert HOSTILE_FILE in browser.execute_script("return document.body.innerText")
    figures[0].click()
    ActionChains(browser).key_down(Keys.SHIFT).click(figures[2]).key_up(Keys.SHIFT).perform()
    person.add(HOSTILE_CLASS)
    person.press("j")
    assert person.shown() == [HOSTILE_CLASS, HOSTILE_CLASS, "left out"]
    for _ in range(20):  # storage that is read too early is empty in one load of six, on a busy machine
        browser.refresh()
        person.wait()
        assert person.shown() == [HOSTILE_CLASS, HOSTILE_CLASS, "left out"]
    person.press("z", Keys.ENTER)
    assert person.shown() == [HOSTILE_CLASS] * 3 and person.all("#enlarged img")[0].size["width"] > 150
    first = person.saved()
    assert first == dict.fromkeys([f"'{HOSTILE_FILE}", "d/red/01.png", "d/red/02.png"], f"'{HOSTILE_CLASS}")

    sources.append("d/blue")
    picks = dinocli.select(sources, 2, weights, examples="labels.csv", page="two.html")
    person = Person(browser, "two.html")
    person.add("blue")
    person.press("2")
    person.add("typo")
    person.all("#classes button")[-1].click()
    assert "typo" not in person.all("#classes")[0].get_attribute("textContent")
    person.all("#classes .give")[1].click()
    assert person.saved() == first | dict.fromkeys(picks, "blue")

    summary = dinocli.predict([*sources, "d/green"], "labels.csv", weights, page="three.html")
    assert [*summary["labels"]] == [HOSTILE_CLASS, "blue"] and summary["examples"] == 5
    person, cards = Person(browser, "three.html"), cards_of("three.html")
    assert person.shown() == [card["guess"] + "?" for card in cards] and len(cards) == 4
    person.press("a", "j")
    wanted = {cards[0]["path"]: cards[0]["guess"].replace("=", "'="), cards[1]["path"]: ""}
    assert person.saved() == first | dict.fromkeys(picks, "blue") | wanted

    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = [
        each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"
    ]
    assert all(url.startswith(("data:", "chrome", "blob:")) or url.endswith(".html") for url in urls)


def test_tiles_frames_deep_images_and_members_are_shown_and_their_labels_read_back(weights):
    dicom(Path("scan.dcm"), np.stack([RAMP, RAMP.T]))
    tifffile.imwrite("deep.tif", RAMP[::-1].copy())
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write(save(Image.fromarray(scene(0, 40, 20)), Path("wide.png")))
    for sources, options in (["scan.dcm", "deep.tif", "a.zip"], {}), (["wide.png", "a.zip"], {"tile": 20}):
        picks = dinocli.select(sources, 4, weights, page="out/p.html", overwrite=True, **options)
        paths = [card["path"] for card in cards_of("out/p.html")]
        assert sorted(paths) == sorted(f"../{pick}" for pick in picks)
        assert len(data_of("out/p.html")["pictures"]) == (
            2 if options else 4
        )  # the same picture is stored once
        Path("out/labels.csv").write_text(
            "\n".join(["path,label", f"{paths[0]},a", *(f"{p},b" for p in paths[1:])])
        )
        rows = dinocli.predict(sources, "out/labels.csv", weights, **options)["predictions"]
        assert [row["given"] for row in rows] == [True] * 4


def test_anomalies_come_worst_first_with_maps_and_keep_the_normal_labels(weights):
    write_plates(".", normal=8, each=3)
    rows = dinocli.anomalies("test", "good", weights, size=32, page="p.html")["scores"]
    rows.sort(key=lambda row: -row["score"])
    wanted = [(row["path"], "faulty" if row["anomalous"] else "good", 2) for row in rows]
    assert [(card["path"], card["guess"], len(card["pictures"])) for card in cards_of("p.html")] == wanted
    assert [row["label"] for row in data_of("p.html")["earlier"]] == ["good"] * 8


@pytest.mark.parametrize("options", [{"k": 2}, {"duplicates": True}])
def test_neighbours_stand_side_by_side(weights, options):
    shutil.copy(write_classes(Path("d"), 3) / "red/00.png", "d/red/again.png")
    dinocli.embed("d", weights, out="e.npz")
    rows = list(dinocli.neighbors("e.npz", page="p.html", **options))
    groups = [row.get("paths") or [row["path"], *(each["path"] for each in row["neighbors"])] for row in rows]
    assert groups == [[card["path"] for card in each["cards"]] for each in data_of("p.html")["sections"]]
    assert rows == list(dinocli.neighbors("e.npz", **options)) != []


@pytest.mark.parametrize(
    ("rows", "kept", "table"),
    [
        ("d/red/00.png,junk", ["junk"], "labels.csv"),
        ("x/a.png,secret", [], "p-labels.csv"),
        ("d/red/00.png,a\nb.png,b,c", [], "p-labels.csv"),
    ],
    ids=["of these images", "of others", "damaged"],
)
def test_save_never_replaces_a_table_whose_labels_it_lacks(weights, rows, kept, table):
    Path("labels.csv").write_text(f"path,label\n{rows}\n")
    dinocli.select(write_classes(Path("d"), 2), 4, weights, page="p.html")
    assert ([row["label"] for row in data_of("p.html")["earlier"]], data_of("p.html")["table"]) == (
        kept,
        table,
    )


@pytest.mark.parametrize("newer", ["labels.csv", "download.csv"])
def test_of_two_tables_the_newer_corrects_the_other(weights, newer):
    for name in ("labels.csv", "download.csv"):
        Path(name).write_text(f"path,label\nd/red/00.png,{name}\n")
        os.utime(name, (0, 1e9 + (name == newer)))
    dinocli.select(write_classes(Path("d"), 1), 1, weights, examples="download.csv", page="p.html")
    assert [row["label"] for row in data_of("p.html")["earlier"]] == [newer]


def test_held_out_images_are_not_picked_and_stay_held_out(images, split_images, weights):
    assert all(Path(each).parts[-3] == "train" for each in dinocli.select(split_images, 30, weights))
    dinocli.predict(split_images, images, weights, page="p.html")
    assert all(card["split"] == Path(card["path"]).parts[-3] for card in cards_of("p.html"))
    assert {row["split"] for row in data_of("p.html")["earlier"]} == {"train"}


def test_corrections_outrank_a_sets_own_labels(weights):
    write_classes(Path("d/train"), 1), write_classes(Path("d/val"), 1, seed=1)
    Path("labels.csv").write_text("path,label\nd/train/red/00.png,junk\nd/train/blue/00.png,\n")
    rows = dinocli.audit("d", weights, examples="labels.csv", page="p.html")["rows"]
    assert [row["label"] for row in rows[:3]] == ["blue", "green", "junk"]
    assert [row["label"] for row in data_of("p.html")["earlier"]] == ["junk", ""]


def test_sections_share_a_full_page_evenly_and_keep_their_first():
    shortlist = Shortlist("abc", most=6)
    for section, ranks in enumerate([range(50, 0, -1), [7], range(10)]):
        for rank in ranks:
            shortlist.add(section, rank, Card(str(rank)))
    assert ["".join(card.name for card in cards) for _, cards in shortlist.sections()] == ["123", "7", "01"]


def test_numbers_are_typed_in_a_browser(browser, weights):
    table = write_numbers("known", 12)
    write_numbers("new", 3, seed=1)
    dinocli.predict("new", table, weights, page="p.html")
    person = Person(browser, "p.html")
    guess = person.shown()[2]
    person.press(
        "1", "2", ",", "5", Keys.ENTER, "x", Keys.ENTER, Keys.BACKSPACE, "7", Keys.ENTER, Keys.ESCAPE, "a"
    )
    assert person.shown() == ["12.5", "7", guess.removesuffix("?")] and not person.classes()
    assert len(person.saved()) == 15
    assert dinocli.predict("new", "labels.csv", weights)["examples"] == 15


def test_tags_are_toggled_in_a_browser(browser, weights):
    table = Path(write_tags("known", 16))
    table.write_text(table.read_text().replace("|", ";"))
    write_tags("new", 3, seed=1)
    dinocli.select("new", 3, weights, examples=table, page="p.html")
    person = Person(browser, "p.html")
    assert person.classes() == ["crack", "dent", "rust"]
    person.press("1", "2", "3", "2", Keys.ARROW_RIGHT, "n", "2", "2")
    assert person.shown() == ["crack|rust", "none", "none"]
    assert person.saved()["known/03.png"] == "crack|rust"
    summary = dinocli.predict("new", "labels.csv", weights)
    assert summary["examples"] == 19 and list(summary["counts"]) == ["crack", "dent", "rust"]
