"""In a browser: the page loses no work, and saves only what a person meant."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import dinocli
from dinocli.errors import UserError
from tests.helpers import save, write_classes
from tests.support.pages import Person, cards_of
from tests.support.plates import write_plates


@pytest.fixture
def opened(browser, weights):
    """Writes a page of picks, and opens it."""
    write_classes(Path("d"), 4)

    def open_page(page="p.html", n=4, **options):
        dinocli.select("d", n, weights, page=page, overwrite=True, **options)
        return Person(browser, page)

    return open_page


def test_a_table_with_other_columns_is_not_replaced_and_nor_is_the_one_in_its_place(opened):
    Path("labels.csv").write_text(text := "path,label,note\nd/red/00.png,a,biopsy confirmed\n")
    Path("p-labels.csv").write_text("path,label\nd/red/01.png,b\n")
    assert opened(examples="labels.csv").saved() == {"d/red/00.png": "a", "d/red/01.png": "b"}
    assert Path("labels.csv").read_text() == text


def test_an_old_page_saves_the_labels_of_a_newer_one(opened, browser):
    person = opened("old.html")
    person.add("a", "b")
    person.press("1", "2")
    person.saved()
    person = opened("new.html", examples="labels.csv")
    person.press("2", "2")
    newer = person.saved()
    assert len(newer) == 4 and Person(browser, "old.html").saved() == newer


def test_a_correction_in_the_table_outranks_what_the_browser_remembers(opened):
    person = opened()
    person.add("a")
    person.press("1")
    (path,) = person.saved()
    Path("labels.csv").write_text(f"path,label\n{path},corrected\n")
    assert opened(examples="labels.csv").saved() == {path: "corrected"}


def test_unsaved_work_outlasts_writing_the_page_again(opened):
    person, cards = opened(), cards_of("p.html")
    person.add("a")
    person.press("1", "1")
    os.remove(cards[3]["path"])
    assert opened().saved() == {card["path"]: "a" for card in cards[:2]}


def test_a_second_download_is_used_or_refused(opened, weights):
    person = opened()
    person.add("a", "b")
    person.press("1", "2")
    person.saved()
    person.press("z", Keys.ARROW_RIGHT, "2", "2")
    person.saved(to="labels (1).csv")
    assert dinocli.predict("d", "labels.csv", weights)["examples"] == 3
    Path("labels (2).csv").write_text("path,label\nd/red/00.png,c\n")
    with pytest.raises(UserError, match=r"labels \(2\).csv was saved after"):
        dinocli.predict("d", "labels.csv", weights)


def test_folders_are_not_saved_as_labels_and_an_empty_table_is_no_error(browser, weights):
    save(Image.new("RGB", (24, 20)), write_classes(Path("d"), 4) / "red/black.png")
    dinocli.audit("d", weights, page="p.html")
    assert Person(browser, "p.html").saved() == {}
    assert len(dinocli.select("d", 3, weights, examples="labels.csv")) == 3
    assert dinocli.audit("d", weights, examples="labels.csv")["kept"] == 12


def test_leaving_out_is_no_class_spares_the_originals_and_can_be_taken_back(browser, weights):
    write_classes(Path("d"), 4)
    for name in ("red", "blue"):
        shutil.copy(f"d/{name}/00.png", f"d/{name}/00 copy.png")

    def audited(**options):
        found = dinocli.audit("d", weights, page="p.html", overwrite=True, **options)
        return {row["path"] for row in found["rows"] if not row["keep"]}, Person(browser, "p.html")

    copies, person = audited()
    person.all("h2 button")[-1].click()
    person.press("j")
    assert {(row["path"], row["label"], row["leave_out"]) for row in person.saved_rows()} == {
        (path, "", "yes") for path in copies
    }
    assert not copies & {*dinocli.select("d", 12, weights, examples="labels.csv")}
    left_out, person = audited(examples="labels.csv")
    assert left_out == copies and len(copies) == 2
    person.all("#sections figure")[-1].click()
    person.press("k")
    person.saved()
    assert len(audited(examples="labels.csv")[0]) == 1


def test_a_double_click_labels_one_image_and_a_name_is_no_shortcut(opened, browser):
    person = opened()
    person.add("ring")
    ActionChains(browser).double_click(person.all("#classes button")[0]).perform()
    assert person.shown() == ["ring", "", "", ""]
    person.add("other", "schizont")
    assert person.shown() == ["ring", "", "", ""] and person.classes() == ["ring", "other", "schizont"]
    person.press("z")
    assert person.shown() == [""] * 4
    ActionChains(browser).key_down(Keys.SHIFT).send_keys("z").key_up(Keys.SHIFT).perform()
    assert person.shown() == ["ring", "", "", ""]


def test_a_renamed_class_keeps_its_key_and_its_place_on_every_page(opened, browser):
    person = opened()
    person.add("zebra", "ant")
    where = "return [...document.querySelectorAll('.give')].map((b) => b.getBoundingClientRect().toJSON())"
    places = browser.execute_script(where)
    person.press("2", "1")
    assert browser.execute_script(where) == places
    person.saved()
    person = opened("next.html", examples="labels.csv")
    person.all("#classes .tool")[0].click()
    browser.switch_to.alert.send_keys("horse")
    browser.switch_to.alert.accept()
    assert list(person.saved().values()) == person.classes() == ["horse", "ant"]
    browser.execute_script("localStorage.clear()")  # as in another person's browser
    assert opened("last.html", examples="labels.csv").classes() == ["horse", "ant"]


def test_enlarging_keeps_the_selection_and_the_slider_passes_keys(opened, browser):
    person = opened()
    person.add("a")
    for figure in person.all("#sections figure")[:2]:
        figure.click()
    person.press(Keys.ENTER, Keys.ESCAPE)
    browser.execute_script("document.getElementById('size').focus()")
    person.press("1")
    assert person.shown() == ["a", "a", "", ""]


def test_the_page_of_anomalies_says_what_was_measured_and_fits_a_phone(browser, weights):
    write_plates(".", normal=8, each=3)
    found = dinocli.anomalies("test", "good", weights, size=32, page="p.html", threshold=0.1)
    phone = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    person = Person(browser, "p.html")
    text = person.all("main")[0].text
    assert found["anomalous"] == 6 and "flags 3 of the 3 normal images" in text and "about" not in text
    assert "Flagged: above 0.1" in text and "--normal" in text and person.all("#colour-key img")
    is_on_top = """const box = arguments[0].getBoundingClientRect();
        const found = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        return arguments[0].contains(found)"""
    buttons = person.all("header button:not([hidden])")
    assert len(buttons) > 4 and all(browser.execute_script(is_on_top, each) for each in buttons)
