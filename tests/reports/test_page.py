import json
import shutil
from pathlib import Path

import pytest

import dinocli
from dinocli.reports.page import ReportWriter
from tests.helpers import TINY
from tests.support.runs import Crash, start

HOSTILE = "<img src=x onerror=alert(1)>.png"


def test_a_browser_shows_it_with_no_error_and_no_request(images, browser):
    shutil.copytree(images, "d")
    Path("d/red", HOSTILE).touch()
    dinocli.train(TINY, "d", eval_data=images, out="<b>run")
    page = Path("<b>run/report.html").resolve().as_uri()
    browser.get(page)
    text = browser.execute_script("return document.body.innerText")
    for part in (
        "<b>run",
        "training took k-NN top-1 from",
        "iBOT loss",
        "Nearest neighbours",
        "step 6",
        "What the student sees",
        HOSTILE,
    ):
        assert part in text
    assert browser.execute_script(
        "return document.images.length > 60 && [...document.images].every(i => i.naturalWidth)"
    )
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    asked = {
        event["params"]["request"]["url"]
        for event in events
        if event["method"] == "Network.requestWillBeSent"
    }
    assert {url for url in asked if not url.startswith(("data:", "chrome"))} == {page}
    browser.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False},
    )
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    # However narrow the screen, no number in the table breaks into two lines.
    browser.execute_script("document.body.style.width = '120px'")
    lines = """return [...document.querySelectorAll('td')].map((cell) => {
        const range = new Range();
        range.selectNodeContents(cell);
        return new Set([...range.getClientRects()].map((box) => box.top)).size;
    })"""
    assert max(browser.execute_script(lines)) == 1


def test_a_killed_run_has_a_report_whose_size_does_not_grow_with_its_length(dino, images):
    run = start(images, ["train.eval_every=2"])
    with pytest.raises(Crash):
        run.train([ReportWriter(run.folder), Crash(5)])
    dino("report", run.path)
    page = run.folder.report.read_text(encoding="utf-8")
    assert "Not finished: step 4 of 6" in page and "So far, at step 4" in page
    with run.folder.metrics.open("a") as file:
        file.writelines(f'{{"step": {step}, "loss": {step % 7}, "lr": null}}\n' for step in range(6, 100_000))
        file.write('{"step": 1')
    assert dino("report", run.path, "-o", "long.html").stdout == "long.html\n"
    assert Path("long.html").stat().st_size < len(page) + 20_000
    assert "not a run's folder" in dino("report", images, status=2).stderr


def test_a_failure_to_draw_does_not_stop_training(images, monkeypatch, caplog):
    monkeypatch.setattr("dinocli.reports.page.pca_pictures", lambda _: 1 / 0)
    assert dinocli.train(TINY, images)["steps"] == 6
    assert caplog.text.count("could not be drawn") == 1 and "Learning rate" in Path(
        "runs/tiny/report.html"
    ).read_text(encoding="utf-8")
