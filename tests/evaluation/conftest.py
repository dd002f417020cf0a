import pytest


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("dinocli.evaluation.search.QUERY_CHUNK", 17)
    monkeypatch.setattr("dinocli.evaluation.search.REFERENCE_CHUNK", 23)
