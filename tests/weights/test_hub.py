"""The hub, imitated on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from dinocli.errors import DinoError
from dinocli.weights.loading import load_model
from tests.support.models import SQUARE, from_transformers

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
REFUSALS = {
    "gated": (401, "GatedRepo"),
    "denied": (403, ""),
    "busy": (429, ""),
    "typo": (401, "RepoNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        _, _, repo, _, revision, name = self.path.split("/")
        commit, file = COMMITS.get(revision, revision), Path("served", name)
        status, code = REFUSALS.get(repo, (200, "") if file.exists() else (404, "EntryNotFound"))
        if self.headers["Authorization"] == "Bearer expired":
            status, code = 401, ""
        if commit not in COMMITS.values():
            status, code = 404, "RevisionNotFound"
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": code, "Content-Length": len(content)}
        for key, value in (headers | {"ETag": hashlib.sha1(content).hexdigest()}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from_transformers("v3").save_pretrained("served", max_shard_size="200KB")
    transformers.DINOv3ViTImageProcessor(size=SQUARE).save_pretrained("served")
    Path("served/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, address = 0, f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("suffix", "branch"), [("", "main"), ("@v1", "v1"), ("@" + "b" * 40, "v1")])
def test_a_revision_is_fetched_once_and_recorded(hub, suffix, branch):
    origin = load_model(f"org/model{suffix}").origin
    assert origin == {"model": "org/model", "commit": COMMITS[branch], "licence": "cc-by-nc-4.0"}
    hub.requests = 0
    assert load_model(f"org/model{suffix}").origin == origin and not hub.requests


def test_the_processor_is_fetched_when_only_the_weights_were_cached(hub):
    for file in Path("served").iterdir():
        if "preprocessor" not in file.name:
            huggingface_hub.hf_hub_download("org/model", file.name)
    assert load_model("org/model").size == 32


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gated", "Accept its terms"),
        ("denied", "Accept its terms"),
        ("busy", "Wait a few minutes"),
        ("typo", "Check the spelling"),
        ("model@v9", "no such branch"),
    ],
)
def test_each_refusal_has_its_own_advice(hub, name, advice):
    with pytest.raises(DinoError, match=advice):
        load_model(f"org/{name}")


def test_a_bad_token_is_named(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "expired")
    with pytest.raises(DinoError, match="refused your token"):
        load_model("org/model")


def test_a_home_that_cannot_be_made_is_not_blamed_on_the_network(hub, monkeypatch):
    Path("home").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", "home/token")
    with pytest.raises(DinoError, match="HF_HOME"):
        load_model("org/model")


def test_a_cache_that_cannot_be_written(hub):
    Path("cache").touch()
    with pytest.raises(DinoError, match="HF_HOME"):
        load_model("org/model")
