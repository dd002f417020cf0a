"""Marking places on the page, in a real browser."""

import json
from pathlib import Path

import numpy as np
import pytest
from selenium.webdriver import Keys

from dinocli.data.annotations.mask_layouts import find_marked_images
from dinocli.data.annotations.object_set import ObjectSet
from dinocli.options import DecodeOptions
from tests.helpers import save
from tests.support.discs import discs, write_discs
from tests.support.pages import Marker, data_of


def test_marks_on_a_tile_are_saved_in_the_files_pixels(dino, weights, browser):
    save(discs(0, (300, 200), 30)[0], Path("new/a <b>.png"))
    dino("select", "new", "-n", 2, "--tile", 100, "--task", "objects", "-m", weights, "--page", "p.html")
    first, second = (each["box"] for each in data_of("p.html")["fields"])
    person = Marker(browser, "p.html")
    at = lambda *places: np.add(np.reshape(places, (-1, 2)), first[:2]).tolist()  # noqa: E731
    person.add("<i>cell", "dust")
    person.drag(*at(10, 10))
    person.press("1", "+")
    person.drag(*at(40, 45))
    person.press("f", "b")
    person.drag(*at(60, 60, 80, 90))
    person.press("o")
    person.drag(*at(10, 60, 30, 60, 30, 80))
    person.press("s")
    person.drag(*at(50, 10, 90, 10))
    person.press("m")
    person.drag(*at(40, 45, 45, 30))  # the point
    person.drag(*at(79, 89, 89, 94))  # the box's corner
    person.press("2", "e")
    person.drag(*at(10, 10))
    person.drag(*at(25, 65))
    person.press("z", "z", "Z")
    browser.refresh()
    person.wait()
    person.press(Keys.RIGHT, "a")
    marked, empty = person.saved_marks()["images"]
    assert (marked["path"], marked["box"], empty["box"], empty["marks"]) == (
        "new/a <b>.png",
        first,
        second,
        [],
    )
    assert [(each["kind"], each["label"]) for each in marked["marks"]] == [
        ("point", "<i>cell"),
        ("box", "dust"),
        ("outline", "<i>cell"),
        ("stroke", "<i>cell"),
    ]
    expected = at(45, 30, 60, 60, 90, 95, 10, 60, 30, 60, 30, 80, 50, 10, 90, 10)
    np.testing.assert_allclose(
        [point for each in marked["marks"] for point in each["points"]], expected, atol=1
    )
    (image,) = ObjectSet.read(find_marked_images("marks.json"), DecodeOptions()).marked
    assert (len(image.objects), len(image.regions)) == (4, 2)
    assert not [each for each in browser.get_log("browser") if each["level"] == "SEVERE"]
    picked = dino("select", "new", "-n", 9, "--tile", 100, "--examples", "marks.json", "-m", weights).stdout
    assert len(picked.splitlines()) == 4


def test_corrected_guesses_are_saved_with_the_examples_and_others_are_not(dino, weights, browser, short_fit):
    write_discs("set", range(4), "boxes")
    write_discs("more", range(10, 13))
    dino(
        "predict", "set/images", "more", "--examples", "set", "-m", weights, "-o", "found", "--page", "p.html"
    )
    fields = data_of("p.html")["fields"]
    assert [each["path"].split("/")[0] for each in fields] == ["more"] * 3
    person = Marker(browser, "p.html")
    person.press("e")
    person.drag(np.mean(fields[0]["marks"][0]["points"], axis=0).tolist())
    *earlier, corrected = person.saved_marks()["images"]
    assert (corrected["path"], corrected["marks"]) == (fields[0]["path"], fields[0]["marks"][1:])
    again, before = (
        ObjectSet.read(find_marked_images(each), DecodeOptions()) for each in ("marks.json", "set")
    )
    assert len(earlier) == 4
    for ours, theirs in zip(again.marked[1:], before.marked, strict=True):
        assert ours.boxes() == pytest.approx(theirs.boxes())
    person.press("a")  # it is no example after all
    person.saved_marks()
    assert len(find_marked_images("marks.json")) == 4


def test_a_page_never_saves_over_other_data(dino, weights):
    write_discs("new", range(2))
    Path("marks.json").write_text(json.dumps({"grades": [1, 2]}))
    dino("select", "new", "-n", 1, "--task", "masks", "-m", weights, "--page", "p.html")
    assert (data_of("p.html")["file"], data_of("p.html")["tool"]) == ("p-marks-2.json", "stroke")
