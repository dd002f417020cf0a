"""Frames of video, judged by decoding each clip from start to end."""

import json
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import dinocli
from dinocli.data.decode.video import read_frame
from dinocli.data.finding import find_images
from dinocli.errors import UserError
from dinocli.options import Columns, DecodeOptions
from dinocli.training.recipe.recipe_files import load_recipe
from dinocli.training.run import Run
from tests.helpers import TINY, json_lines, picture, save

STRIP = np.random.default_rng(0).integers(0, 256, (6, 40, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def panning(count):
    return [STRIP[:, 2 * at : 2 * at + 64] for at in range(count)]


def write_clip(name, frames, codec="libx264", rate=10, pixels="yuv420p", rotation=0, **options):
    Path(name).parent.mkdir(exist_ok=True)
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            form = "rgb24" if frame.ndim == 3 else pixels
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format=form)))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "open-gop=1"}),
        ("a.mkv", "libx264", {}),
        ("a.mts", "libx264", {}),
        ("a.avi", "libx264", {}),
        ("a.avi", "mpeg4", {"bf": "2"}),
        ("a.webm", "libvpx-vp9", {}),
    ],
)
def test_any_frame_is_found_in_any_order(name, codec, options):
    write_clip(name, panning(70), codec, Fraction(30000, 1001), g="20", **options)
    with av.open(name) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for number in [*range(70), *range(0, 70, 7), *np.random.default_rng(0).permutation(70)]:
        found = read_frame(str(Path(name).resolve()), number, DecodeOptions())
        np.testing.assert_array_equal(found.values, expected[number], str(number))
    assert list(find_images([name]).paths()) == [f"{name}#{number}" for number in (0, 30, 60)]


def test_clips_take_their_folders_label_and_are_each_a_group(dino, weights):
    for name in ("clips/idle/a.mp4", "clips/busy/b.mp4"):
        Path("clips").mkdir(exist_ok=True)
        write_clip(name, panning(20))
    images = find_images(["clips"], Columns(fps=2))
    assert images.labels.counts() == {"busy": 4, "idle": 4}
    assert images.groups.counts() == {"clips/busy/b.mp4": 4, "clips/idle/a.mp4": 4}
    rows = json_lines(dino("embed", "clips", "-m", weights, "--fps", 2, "--precision", "fp32").stdout)
    assert rows[1]["path"] == "clips/busy/b.mp4#5"
    alone = dinocli.embed("clips/busy/b.mp4#5", weights, precision="fp32").embeddings
    np.testing.assert_allclose(alone[0], rows[1]["embedding"], atol=1e-4)
    assert "holds 20 frames" in dino("embed", "clips/busy/b.mp4#20", "-m", weights, status=2).stderr
    assert "above 0" in dino("embed", "clips", "-m", weights, "--fps", 0, status=2).stderr


def test_a_phones_frames_are_upright_and_deep_ones_keep_their_values():
    write_clip("a.mov", panning(1), "png", pixels="rgb24", rotation=-90)
    turned = Image.fromarray(panning(1)[0]).rotate(-90, expand=True)
    np.testing.assert_array_equal(read_frame(str(Path("a.mov").resolve()), 0, DecodeOptions()).values, turned)
    deep = 3 * STRIP[:, :64, 0].astype(np.uint16)
    write_clip("a.mkv", [deep], "ffv1", pixels="gray16le")
    found = read_frame(str(Path("a.mkv").resolve()), 0, DecodeOptions())
    np.testing.assert_array_equal(found.values[..., 0], deep)


def test_training_leaves_out_frames_that_repeat_but_keeps_a_small_change():
    rng = np.random.default_rng(0)
    still = [(STRIP[:, :64] + rng.normal(0, 1, (48, 64, 3))).clip(0, 255).astype(np.uint8) for _ in range(6)]
    still[4][10:13, 10:13] ^= 128
    write_clip("clips/a.mov", still[:5] + panning(30)[1:], "png", rate=1, pixels="rgb24")
    plan = Run(load_recipe(TINY, ["data.train=clips"]), Path("run"), "cpu", DecodeOptions(0)).preview()
    assert list(map(plan.images.frame, range(len(plan.images)))) == [0, *range(4, 34)]
    summary = dinocli.train(TINY, "clips", fps=0.5, workers=1)
    record = json.loads(Path(summary["run"], "dino-run.json").read_text())
    assert summary["skipped_files"] == 0 and record["resolved"]["data.fps"] == 0.5


def test_videos_beside_pictures_are_passed_over(caplog):
    for seed in range(2):
        save(picture(seed), Path(f"photos/IMG_{seed}.jpg"))
    write_clip("photos/IMG_0.mov", panning(3))
    assert len(find_images(["photos"])) == 2 and "Passed over 1 video" in caplog.text
    assert list(find_images(["photos/*.mov"]).paths()) == ["photos/IMG_0.mov#0"]


def test_a_bad_clip_is_named_and_a_playlist_is_not_followed(dino, weights):
    write_clip("clips/good.mp4", panning(10))
    Path("clips/cut.mp4").write_bytes(Path("clips/good.mp4").read_bytes()[:900])
    Path("clips/list.avi").write_text("ffconcat version 1.0\nfile good.mp4\n")
    result = dino("embed", "clips", "-m", weights)
    assert [row["path"] for row in json_lines(result.stdout)] == ["clips/good.mp4#0"]
    assert "Skipped clips/cut.mp4" in result.stderr and "Skipped clips/list.avi" in result.stderr


def test_without_pyav_the_error_says_what_to_install(monkeypatch):
    write_clip("a.mp4", panning(1))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="pip install av"):
        find_images(["a.mp4"])
