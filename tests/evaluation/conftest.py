import pytest


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("dinocli.embedding.embeddings.QUERY_CHUNK", 17)
    monkeypatch.setattr("dinocli.embedding.embeddings.REFERENCE_CHUNK", 23)
