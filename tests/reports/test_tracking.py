"""Trackers, judged by what their own libraries read back from a local store."""

import json
from pathlib import Path

import pytest

import dinocli
from dinocli.errors import Stopped
from dinocli.reports import tracking
from dinocli.training.listeners import Listener, read_metrics
from tests.helpers import TINY


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


class StopsAtStep3(Listener):
    def stepped(self, row, seconds_left):
        if row["step"] == 3:
            raise Stopped(2, "stopped")


def losses():
    return {row["step"]: row["loss"] for row in read_metrics(Path("run/metrics.jsonl")) if "loss" in row}


def test_mlflow_gets_the_recipe_and_the_rows_in_one_entry_across_a_stop(images):
    import mlflow

    def entry():
        (only,) = client.search_runs([client.get_experiment_by_name("dino").experiment_id])
        return only

    given = {"out": "run", "track": "mlflow", "overrides": {"train.checkpoint_every": 2}}
    with pytest.raises(Stopped):
        dinocli.train(TINY, images, listeners=[StopsAtStep3()], **given)
    client = mlflow.MlflowClient()
    assert entry().info.status == "KILLED"
    assert dinocli.train(TINY, images, **given)["resumed_from"] == 2
    history = client.get_metric_history(entry().info.run_id, "loss")
    assert {each.step: each.value for each in history} == pytest.approx(losses())
    assert entry().info.status == "FINISHED"
    assert entry().data.params["data.train"] == f"[{images.name}]"


def test_wandb_gets_the_rows_and_no_folder_of_images(dino, images):
    import wandb

    dino("train", TINY, "--data", images, "-o", "run", "--track", "wandb")
    wandb.teardown()
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    content = stored.read_bytes()
    assert all(json.dumps(loss)[:8].encode() in content for loss in losses().values())
    assert b"optimizer.lr.peak" in content and str(images).encode() not in content


def test_a_tracker_that_cannot_start_is_refused(dino, images, monkeypatch):
    words = "train", TINY, "--data", images, "--track"
    assert "mlflow or wandb" in dino(*words, "neptune", status=2).stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    assert "mlflow could not start" in dino(*words, "mlflow", status=2).stderr


def test_a_tracker_that_fails_later_does_not_end_the_run(dino, images, monkeypatch):
    def down(*_):
        raise ConnectionError("the server is down")

    monkeypatch.setattr(tracking.MLflow, "_open", lambda *_: "id")
    monkeypatch.setattr(tracking.MLflow, "_send", down)
    monkeypatch.setattr(tracking.MLflow, "_close", down)
    said = dino("train", TINY, "--data", images, "-o", "run", "--track", "mlflow").stderr
    assert said.count("missed some figures") == 1 and Path("run/last.safetensors").exists()
