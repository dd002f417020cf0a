"""`embed`, `predict` and `anomalies` go on where they stopped, and end as if they had not."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from dinocli.embedding.embedder import Embedder
from dinocli.embedding.rows import read_embeddings
from dinocli.weights.native import save_weights
from tests.helpers import picture, random_model, save, write_classes


class Counter:
    """Counts the images that reach the model, and can stop the command at one of them."""

    def __init__(self, monkeypatch):
        self.seen, self.stop_at, self.error = 0, None, KeyboardInterrupt()
        normalised = Embedder.normalised

        def counted(embedder, pixels):
            if self.stop_at is not None and self.seen >= self.stop_at:
                self.seen, self.stop_at = 0, None
                raise self.error
            self.seen += len(pixels)
            return normalised(embedder, pixels)

        monkeypatch.setattr(Embedder, "normalised", counted)


@pytest.fixture
def model(monkeypatch):
    return Counter(monkeypatch)


@pytest.fixture
def embed(dino, weights):
    write_classes(Path("d"), 12)
    return lambda *more, **options: dino("embed", "d", "-m", weights, "--batch-size", 4, *more, **options)


def assert_same(one, other):
    one, other = read_embeddings(Path(one)), read_embeddings(Path(other))
    assert list(one.paths) == list(other.paths) and one.labels.counts() == other.labels.counts()
    np.testing.assert_allclose(one.vectors, other.vectors, atol=1e-5)
    assert not list(Path().glob(".dino-partial-*"))


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".csv", ".jsonl", ".parquet"])
def test_embed_goes_on_after_ctrl_c(embed, model, suffix):
    model.stop_at = 20
    assert "goes on from there" in embed("-o", f"e{suffix}", status=130).stderr
    assert not Path(f"e{suffix}").exists()
    embed("-o", f"e{suffix}")
    assert model.seen == 16
    embed("-o", f"unbroken{suffix}")
    assert_same(f"e{suffix}", f"unbroken{suffix}")


def test_embed_goes_on_after_a_full_disk(embed, model):
    model.stop_at, model.error = 20, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert "No space left" in embed("-o", "e.npz", status=1).stderr
    embed("-o", "e.npz")
    assert model.seen == 16


def test_embed_goes_on_once_a_run_of_bad_files_is_mended(embed, model):
    for number in range(12):
        Path(f"d/red/z{number}.png").write_bytes(b"no picture")
    assert "cannot be read" in embed("-o", "e.npz", status=2).stderr
    for number in range(12):
        save(picture(number), Path(f"d/red/z{number}.png"))
    model.seen = 0
    embed("-o", "e.npz")
    assert model.seen == 12
    embed("-o", "unbroken.npz")
    assert_same("e.npz", "unbroken.npz")


@pytest.mark.parametrize("change", ["option", "model", "image", "list", "lost vectors", "half a journal"])
def test_nothing_stale_is_kept(dino, model, change):
    write_classes(Path("d"), 12)
    save_weights(random_model(), Path("m.safetensors"))
    command, model.stop_at = ["embed", "d", "-m", "m.safetensors", "--batch-size", 4], 20
    dino(*command, "-o", "e.npz", status=130)
    (partial,) = Path().glob(".dino-partial-*")
    if change == "option":
        command.append("--l2")
    elif change == "model":
        save_weights(random_model(seed=1), Path("m.safetensors"))
    elif change == "image":
        save(picture(99), Path("d/blue/09.png"))
    elif change == "list":
        Path("d/blue/09.png").unlink()
    elif change == "lost vectors":
        os.truncate(partial / "new/e.npz", 1000)
    else:
        (journal,) = partial.glob("*/journal.sqlite")
        os.truncate(journal, journal.stat().st_size - 500)
    dino(*command, "-o", "e.npz")
    dino(*command, "-o", "unbroken.npz")
    assert_same("e.npz", "unbroken.npz")


def test_an_npz_is_written_in_place(embed, monkeypatch):
    sizes, write = [], np.save

    def measured(*arguments):
        files = (path for path in Path().glob(".dino-partial-*/**/*") if path.is_file())
        sizes.append(sum(path.stat().st_size for path in files if path.name != "journal.sqlite"))
        write(*arguments)

    monkeypatch.setattr(np, "save", measured)  # the last member is written with it
    embed("-o", "e.npz", "--pool", "patches")
    assert 0.9 < max(sizes, default=0) / os.path.getsize("e.npz") < 1.1


@pytest.mark.parametrize("stop_at", [8, 40, 56])
@pytest.mark.parametrize(
    "command", ["predict --batch-size 4 --examples", "anomalies --size 16 --maps maps --normal"]
)
def test_answers_go_on(dino, images, weights, model, monkeypatch, command, stop_at):
    monkeypatch.setattr("dinocli.heads.normal._SECONDS_BETWEEN_SAVES", 0)
    write_classes(Path("d"), 12, seed=5)
    Path("d/blue/05.png").write_bytes(b"no picture")
    words = [*command.split(), images, "d", "-m", weights, "-o", "r.csv"]
    dino(*words)
    whole, rows = model.seen, Path("r.csv").read_text()
    maps = {path.name: path.read_bytes() for path in Path("maps").glob("*")}
    Path("r.csv").unlink(), shutil.rmtree("maps", ignore_errors=True)
    shutil.rmtree(os.environ["DINO_CACHE"])
    model.seen, model.stop_at = 0, stop_at
    dino(*words, status=130)
    dino(*words)
    assert model.seen <= whole - stop_at + 4 and Path("r.csv").read_text() == rows
    assert {path.name: path.read_bytes() for path in Path("maps").glob("*")} == maps
    assert not list(Path().rglob(".dino-partial-*"))


def test_predict_goes_on_past_its_sample_without_a_cache(dino, images, weights, model, monkeypatch):
    monkeypatch.setenv("DINO_CACHE", "off")
    monkeypatch.setattr("dinocli.tasks.pooled.MOST_UNLABELLED", 8)
    words = (
        "predict",
        write_classes(Path("d"), 12, seed=5),
        "--examples",
        images,
        "-m",
        weights,
        "--batch-size",
        4,
    )
    dino(*words, "-o", "whole.csv", "--counts", "whole-counts.csv")
    model.seen, model.stop_at = 0, 36 + 8 + 20
    dino(*words, "-o", "r.csv", "--counts", "counts.csv", status=130)
    assert (
        "Resuming" in dino(*words, "-o", "r.csv", "--counts", "counts.csv").stderr
        and model.seen == 36 + 8 + 8
    )
    assert Path("r.csv").read_text() == Path("whole.csv").read_text()
    assert Path("counts.csv").read_text() == Path("whole-counts.csv").read_text()


def test_a_file_that_was_replaced_by_one_of_its_size_and_time_is_read_again(embed, model):
    save(picture(0), Path("d/blue/0.bmp")), save(picture(1), Path("other.bmp"))
    os.utime("d/blue/0.bmp", (1e9, 1e9)), os.utime("other.bmp", (1e9, 1e9))
    model.stop_at = 20
    embed("-o", "e.npz", status=130)
    os.replace("other.bmp", "d/blue/0.bmp")
    embed("-o", "e.npz")
    embed("-o", "unbroken.npz")
    assert_same("e.npz", "unbroken.npz")


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of mapped files")
def test_a_resume_maps_no_file_of_kept_work(dino, images, weights, model, monkeypatch):
    """Windows cannot replace or delete a file that is mapped."""
    monkeypatch.setattr("dinocli.heads.normal._SECONDS_BETWEEN_SAVES", 0)
    words, model.stop_at = ["anomalies", images, "--normal", images, "--size", 16, "-m", weights], 32
    dino(*words, "-o", "r.csv", status=130)
    maps, normalised = [], Embedder.normalised
    monkeypatch.setattr(
        Embedder,
        "normalised",
        lambda *given: maps.append(Path("/proc/self/maps").read_text()) or normalised(*given),
    )
    assert "Resuming" in dino(*words, "-o", "r.csv").stderr
    assert maps and not any(".dino-partial-" in each for each in maps)
