import re
from pathlib import Path

import dinocli
from tests.helpers import TINY, write_classes


def test_runs_are_compared_on_one_page(dino, images):
    write_classes(Path("patients/other"), 4)
    dinocli.train(TINY, images, out="a/<b>")
    dinocli.train(TINY, images, eval_data=images, out="b/run", overrides={"optimizer.lr": 0.0123})
    dinocli.train(TINY, images, eval_data="patients/other", out="c/run")
    assert dino("report", "a/<b>", "b/run").stdout.strip() == "comparison.html"
    page = Path("comparison.html").read_text("utf-8")
    assert "&lt;b&gt;" in page and "<td>0.0123</td>" in page and "train.steps" not in page
    # Only the second run was scored, and it keeps its colour in that chart.
    lines = [re.findall(r'<polyline class="(s\d)', figure) for figure in page.split("<figure>")[1:3]]
    assert lines == [["s1"], ["s0", "s1"]]
    assert "cannot be compared" not in page and str(images.parent) not in page
    assert "--overwrite" in dino("report", "b/run", "c/run", status=2).stderr
    page = dinocli.report(["b/run", "c/run"], overwrite=True).read_text("utf-8")
    assert "<b>c/run</b>" in page and "cannot be compared" in page and "patients" not in page
    assert "twice" in dino("report", "b/run", "b/run", "-o", "x.html", status=2).stderr
    assert "not a run's folder" in dino("report", "b/run", "gone", "-o", "x.html", status=2).stderr
