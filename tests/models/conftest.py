import pytest

from portable_fusions.models import tracing


@pytest.fixture
def traces(monkeypatch):
    made, rewrite = [], tracing.rewrite.rewrite
    monkeypatch.setattr(tracing.rewrite, "rewrite", lambda gm: made.append(gm) or rewrite(gm))
    return made
