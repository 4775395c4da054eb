import pytest
import torch

from portable_fusions import device as devices
from portable_fusions.cli import generation
from tests.support import graphs
from tests.support.twins import CAPTURED, REPLAYED, Twins


@pytest.fixture
def build(device, unprobed, monkeypatch):
    if device.type == "cpu":
        graphs.attach(monkeypatch)
    if not devices.of(device).has_graphs:
        pytest.skip("needs graphs")
    with torch.nn.attention.sdpa_kernel(generation.NOT_CUDNN):  # whose bits vary in decoding
        yield lambda *args, **kwargs: Twins(device, *args, **kwargs)


@pytest.fixture
def warm(build):
    twins = build()
    assert twins.check(steps=2) == {CAPTURED: 1, REPLAYED: 1}
    return twins
