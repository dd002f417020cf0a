import csv
import multiprocessing
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import dinocli
from dinocli import hardware
from dinocli.data.finding import find_images
from dinocli.data.preprocessing import Resizer
from dinocli.embedding.embedder import Embedder, FeatureSpec
from dinocli.embedding.patches import patch_embedder, patch_grid, patch_grids
from dinocli.embedding.rows import FORMATS, read_embeddings
from dinocli.hardware import choose_hardware
from dinocli.options import DecodeOptions, Options
from tests.helpers import DINO, json_lines, picture, random_model, save


def embed(images, model, **options):
    return dinocli.embed(images, model, precision="fp32", **options)


def test_pools_leave_the_registers_out():
    model, image = random_model(registers=3), picture(0, (24, 8))
    image.save("a.png")
    pixels = (np.array(image) / 255 - model.mean) / model.std
    tokens = model.backbone(torch.tensor(pixels).permute(2, 0, 1)[None].float())[0].detach().numpy()
    cls, patches = tokens[0], tokens[4:]
    expected = {
        "cls": cls,
        "mean": patches.mean(0),
        "cls+mean": np.r_[cls, patches.mean(0)],
        "patches": patches.reshape(2, 6, 32),
    }
    for pool, vector in expected.items():
        for l2 in (False, True):
            scale = np.linalg.norm(vector, axis=-1, keepdims=True) if l2 else 1
            np.testing.assert_allclose(
                embed("a.png", model, pool=pool, size=(8, 24), fit="squash", l2=l2).embeddings[0],
                vector / scale,
                atol=1e-5,
            )


@pytest.mark.parametrize(
    ("fit", "size", "expected"),
    [
        ("crop", (28, 28), lambda image: image.resize((64, 32)).crop((18, 2, 46, 30))),
        ("crop", (14, 56), lambda image: image.resize((64, 32)).crop((4, 9, 60, 23))),
        ("squash", (28, 14), lambda image: image.resize((14, 28))),
        ("pad", (28, 28), lambda image: image.resize((28, 14)).crop((0, -7, 28, 21))),
    ],
)
def test_fits(fit, size, expected):
    image = picture(0, (100, 50))
    fitted = Resizer(*size, fit, (0, 0, 0))(torch.from_numpy(np.array(image)))
    assert np.abs(fitted.numpy().astype(int) - np.array(expected(image))).max() <= 1


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_match_their_paths_when_files_are_skipped(images, caplog, workers):
    shutil.copytree(images, "d")
    for name in ("blue/00", "green/04", "green/05", "green/06", "green/07", "red/11"):
        Path(f"d/{name}.png").write_bytes(b"no image")
    model = random_model()
    result = embed("d", model, batch_size=4, workers=workers)
    assert len(result.paths) == 30 and result.labels == [path.split("/")[1] for path in result.paths]
    np.testing.assert_allclose(
        result.embeddings, [embed(path, model).embeddings[0] for path in result.paths], atol=1e-5
    )
    assert caplog.text.count("d/green/05.png") == 1 and "Skipped 6 files of 36" in caplog.text


def test_rows_come_out_before_later_images_are_read(images):
    shutil.copytree(images, "d")
    stream = Embedder(
        random_model(), FeatureSpec(), choose_hardware("cpu"), DecodeOptions(0), batch_size=4
    ).stream(find_images(["d"]))
    assert list(next(stream)[0]) == [0, 1, 2, 3]
    os.remove("d/blue/05.png")
    assert list(next(stream)[0]) == [4, 6, 7]


@pytest.mark.parametrize(
    ("suffix", "pool"),
    [
        (suffix, pool)
        for suffix in FORMATS
        for pool in ("cls", "patches")
        if (suffix, pool) != (".csv", "patches")
    ],
)
def test_every_format_gives_back_what_was_written(dino, weights, suffix, pool):
    names = ["=1+1.png", "é [red].png", 'new\nline,"x".png', "gone.png"]
    for index, name in enumerate(names[:3]):
        picture(index).save(name)
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [
                ("path", "label", "split", "group"),
                *zip(names, ["007", "=x", "", "z"], ["train", "test", "", ""], "ppqq", strict=True),
            ]
        )
    dino("embed", "t.csv", "-m", weights, "--pool", pool, "--precision", "fp32", "-o", f"out/e{suffix}")
    read = read_embeddings(Path(f"out/e{suffix}"))
    np.testing.assert_array_equal(read.vectors, embed("t.csv", weights, pool=pool).embeddings)
    assert list(read.paths) == names[:3]
    assert [(read.labels[i], read.splits[i], read.groups[i]) for i in range(3)] == [
        ("007", "train", "p"),
        ("=x", "test", "p"),
        (None, None, "q"),
    ]
    assert read.made_with.get("model") == str(weights) and read.skipped_files == 1


def test_other_programs_read_the_files(dino, weights):
    save(picture(0), Path("d/=cat/a.png"))
    for suffix in FORMATS:
        dino("embed", "d", "-m", weights, "-o", f"e{suffix}")
    arrays = np.load("e.npz", allow_pickle=False)
    vector = arrays["embeddings"][0]
    assert (arrays["paths"].tolist(), arrays["labels"].tolist(), vector.dtype) == (
        ["d/=cat/a.png"],
        ["=cat"],
        np.float32,
    )
    assert (np.load("e.npy") == vector).all() and Path("e.paths.txt").read_text() == "d/=cat/a.png\n"
    for (row,) in (
        pyarrow.parquet.read_table("e.parquet").to_pylist(),
        json_lines(Path("e.jsonl").read_text()),
    ):
        assert (
            list(row)[:3] == ["path", "label", "embedding"] and (np.float32(row["embedding"]) == vector).all()
        )
    (row,) = csv.DictReader(Path("e.csv").read_text().splitlines())
    assert row["label"] == "'=cat" and np.float32(row["e31"]) == vector[31]


def test_a_closed_pipe_ends_quietly(images, weights):
    paths = "".join(f"{path}\n" for path in images.rglob("*.png")) * 40
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*DINO, "embed", "-", "-m", weights, "-q", "--workers", "2"], text=True, **pipes
    ) as process:
        process.stdin.write(paths)
        process.stdin.close()
        (row,) = json_lines(process.stdout.readline())
        process.stdout.close()
        assert (process.stderr.read(), process.wait(), row["path"]) == ("", 0, paths.split("\n")[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "18"], "16 or 20 would do"),
        (["--size", "big"], "HEIGHTxWIDTH"),
        (["--size", "40000"], "over the limit"),
        (["-o", "e.xlsx"], ".npz, .npy"),
        (["-o", "labels.csv"], "--overwrite"),
        (["-o", "my.npy"], "my.labels.csv exists"),
        (["-o", "e.csv", "--pool", "patches"], "cannot hold a grid"),
        (["broken.png", "--strict", "-o", "old.npz", "--overwrite"], "Cannot read broken.png"),
    ],
)
def test_a_mistake_changes_no_file(dino, weights, arguments, message):
    Image.new("RGB", (9, 9)).save("a.png")
    for name in ("labels.csv", "my.labels.csv", "broken.png", "old.npz"):
        Path(name).write_text("path\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in dino("embed", "a.png", "-m", weights, *arguments, status=2).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.fixture
def embedder(weights):
    options = Options(device="cpu", precision="fp32", workers=0)
    return Embedder(dinocli.load_model(weights), FeatureSpec(), options.hardware, options.decoding, 5)


def test_a_card_gets_the_next_batch_before_the_last_is_used(images, embedder, monkeypatch):
    found = find_images([str(images)])
    in_turn = list(embedder.stream(found))
    monkeypatch.setitem(hardware.BATCHES_AHEAD, "cpu", 1)
    started = []
    real = embedder.start
    embedder.start = lambda *arguments: (started.append(None), real(*arguments))[1]
    for number, (rows, vectors) in enumerate(embedder.stream(found)):
        assert len(started) == min(number + 2, len(in_turn))
        np.testing.assert_equal((rows, vectors), in_turn[number])
    assert number == len(in_turn) - 1


@pytest.mark.parametrize("works", [True, False])
def test_a_long_job_is_compiled_once_or_goes_on_without(images, embedder, monkeypatch, caplog, works):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph if works else 1 / 0

    found = find_images([str(images)]).take(np.arange(33))
    plain = np.concatenate([vectors for _, vectors in embedder.stream(found)])
    monkeypatch.setattr("dinocli.embedding.embedder.repays_compiling", lambda *_: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    np.testing.assert_allclose(np.concatenate([each for _, each in embedder.stream(found)]), plain, atol=1e-5)
    assert len(graphs) == 1 and caplog.text.count("runs uncompiled") == (not works)


@pytest.mark.parametrize(("workers", "ahead", "start"), [(0, 0, 0), (2, 1, 0), (2, 0, 6)])
def test_patches_in_batches_are_those_of_each_image_alone(weights, monkeypatch, workers, ahead, start):
    monkeypatch.setitem(hardware.BATCHES_AHEAD, "cpu", ahead)
    for index in range(14):
        save(picture(index, (40, 20) if index % 3 else (20, 20)), Path(f"d/{index:02}.png"))
    Path("d/07.png").write_bytes(b"")
    options = Options(device="cpu", precision="fp32", workers=workers)
    model = dinocli.load_model(weights)
    embedder = patch_embedder(model, options.hardware, options.decoding, (16, 16), batch_size=4)
    batches = []
    embedder.ready.backbone.patch_embed.register_forward_pre_hook(lambda _, x: batches.append(len(x[0])))
    grids = patch_grids(embedder, find_images(["d"]), lambda _: None, start=start)
    found = [next(grids)]
    assert len(multiprocessing.active_children()) == workers
    found += grids
    assert [each.row for each in found] == [row for row in range(start, 14) if row != 7] and max(batches) == 3
    for each in found:
        np.testing.assert_array_equal(each.pixels, Image.open(f"d/{each.row:02}.png"))
        torch.testing.assert_close(each.grid, patch_grid(embedder, each.pixels), atol=1e-5, rtol=0)
