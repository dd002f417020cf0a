import pytest


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("dinocli.features.search.QUERY_CHUNK", 17)
    monkeypatch.setattr("dinocli.features.search.REFERENCE_CHUNK", 23)
