import pytest

from portable_fusions.replay import code
from tests.support.twins import CAPTURED, REPLAYED, Twins


@pytest.fixture
def build(device, replaying):
    return lambda *args, **kwargs: Twins(device, *args, **kwargs)


@pytest.fixture
def trusted(monkeypatch):
    """The tests' own code passes for transformers', as if a new release had it."""
    monkeypatch.setattr(code, "_TRUSTED", code._TRUSTED | {"tests"})


@pytest.fixture
def warm(build):
    twins = build()
    assert twins.check(steps=2) == {CAPTURED: 1, REPLAYED: 1}
    return twins
