"""Reading a page's data, and using the page as a person would."""

import csv
import json
import re
import shutil
from pathlib import Path

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.support.ui import WebDriverWait


def data_of(page):
    return json.loads(re.search(r'"application/json">(.*?)</script>', Path(page).read_text("utf-8"))[1])


def cards_of(page):
    return [card for section in data_of(page)["sections"] for card in section["cards"]]


class Person:
    def __init__(self, browser, page):
        self.browser = browser
        browser.get(Path(page).resolve().as_uri())
        self.wait()

    def wait(self):
        WebDriverWait(self.browser, 30, 0.02).until(lambda _: not self.all("body[inert]"))

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def shown(self):
        return [each.text for each in self.all("#sections .class")]

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def add(self, *names):
        self.all("#name")[0].click()
        for name in names:
            self.press(name, Keys.ENTER)
        self.press(Keys.ESCAPE)

    def classes(self):
        return [each.text.split()[1] for each in self.all("#classes .give")]

    def _downloaded(self, to=None):
        self.all("#save")[0].click()
        name = self.all("#save")[0].text.removeprefix("Save ")
        file = Path("downloads", name)
        WebDriverWait(self.browser, 30, 0.05).until(lambda _: file.exists() and file.stat().st_size)
        return shutil.move(file, to or name)

    def saved_rows(self, to=None):
        with open(self._downloaded(to), newline="", encoding="utf-8-sig") as text:
            return list(csv.DictReader(text))

    def saved(self, to=None):
        return {row["path"]: row["label"] for row in self.saved_rows(to)}


class Marker(Person):
    def drag(self, *places):
        """Through these places, in the image's own pixels. One place is a click."""
        script = """
            const toScreen = document.getElementById("canvas").getScreenCTM();
            return arguments[0].map(([x, y]) => new DOMPoint(x, y).matrixTransform(toScreen));"""
        actions = ActionBuilder(self.browser, duration=0)
        for number, each in enumerate(self.browser.execute_script(script, list(places))):
            actions.pointer_action.move_to_location(round(each["x"]), round(each["y"]))
            if not number:
                actions.pointer_action.pointer_down()
        actions.pointer_action.pointer_up()
        actions.perform()

    def saved_marks(self):
        return json.loads(Path(self._downloaded()).read_text("utf-8"))
