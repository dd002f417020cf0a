"""As a library, the package leaves its host's settings alone."""

import warnings
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image, ImageFile

import dinocli
from tests.helpers import TINY, picture, save
from tests.support.runs import process_settings


def test_the_hosts_settings_neither_change_nor_change_our_results(weights, monkeypatch):
    for index in range(3):
        save(picture(index), Path(f"d/{index}.png"))
    pillow_heif.from_pillow(picture(3)).save("d/3.heic")
    Path("d/cut.jpg").write_bytes(save(picture(4, (200, 200)), Path("whole.jpg")).read_bytes()[:1500])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    monkeypatch.setattr("ctypes.CDLL", None)  # so that telling the allocator anything fails
    before, filters = process_settings(), list(warnings.filters)
    assert dinocli.embed("d", weights).paths == ["d/0.png", "d/1.png", "d/2.png", "d/3.heic"]
    assert warnings.filters == filters
    dinocli.train(TINY, "d", overrides={"train": {"threads": 2, "steps": 1}})
    assert process_settings() == before


@pytest.mark.parametrize("command", [[], ["train"], ["visualize", "pca"]])
def test_help_shows_no_type_beside_a_flag(dino, command):
    text = dino(*command, "--help").stdout
    assert "--quiet" in text and "bool" not in text.lower()
