import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from dinocli.cli.app import app
from dinocli.errors import DinoError, log
from dinocli.launching import keep_freed_memory
from dinocli.weights.loading import load_model
from dinocli.weights.native import save_weights
from tests.helpers import random_model, write_classes
from tests.support.discs import shorten_objects

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run side by side, one on each core.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Many tests start the command, which would otherwise compile its source each time.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
keep_freed_memory()


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and transformers hold


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working folder, and notices reach `caplog` whatever ran before."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "config"))
    monkeypatch.setenv("DINO_CACHE", str(tmp_path_factory.mktemp("cache")))
    torch.set_num_threads(1)
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)


@pytest.fixture
def short_fit(monkeypatch):
    """The heads for masks and objects learn plain colours in a few steps."""
    shorten_objects(monkeypatch)
    monkeypatch.setattr("dinocli.evaluation.mask_fitting.STEPS", 120)
    monkeypatch.setattr("dinocli.evaluation.mask_fitting._SHARE_FOR_A_FOLD", 0.05)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """red/, green/ and blue/, with 12 images each."""
    return write_classes(tmp_path_factory.mktemp("images"), 12)


@pytest.fixture(scope="session")
def split_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    write_classes(folder / "train", 10, seed=1)
    write_classes(folder / "test", 5, seed=2)
    return folder


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_weights(random_model(registers=2), path)
    return path


@pytest.fixture
def dino():
    """Runs a command in this process, and checks its exit status."""

    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def released():
    """Loads a hub model. Offline that skips the test, except in CI."""

    def load(name):
        try:
            return load_model(name)
        except DinoError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} is not available: {error}")

    return load
