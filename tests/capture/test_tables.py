"""Rotary tables that a model makes in float64 take fewer eager calls."""

import pytest
import torch
from diffusers.models.transformers.transformer_flux2 import Flux2PosEmbed

import portable_fusions as pf
from portable_fusions.capture import calls
from tests.support.checks import assert_identical, counts
from tests.support.programs import blocks

pytestmark = pytest.mark.usefixtures("unprobed")


def test_axes_share_their_frequencies_and_are_joined_by_kernels(randn, traces):
    eager, ids = Flux2PosEmbed(2000, [8, 8, 16]), randn(20, 3) * 50
    model = pf.patch(Flux2PosEmbed(2000, [8, 8, 16]))
    model(ids)
    for pair in zip(model(ids), eager(ids), strict=True):
        assert_identical(*pair)
    [graph] = traces
    assert [calls.name_of(node) for node in graph.nodes].count("arange") == 2
    assert [kernel for _, kernel, _ in counts(model)] == ["cat"]


def steps(x):
    return torch.arange(8, dtype=torch.float64, device=x.device) / 3


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (steps(x), steps(x), x * 2 + 1),
        lambda m, x: (steps(x)[:], steps(x).double(), x * 2 + 1),
        lambda m, x: (steps(x).mul_(2) + 1, steps(x) + 1, x * 2 + 1),
    ],
    ids=["returned", "viewed", "written"],
)
def test_equal_tables_stay_apart_where_that_could_be_seen(forward, randn):
    model, x = pf.patch(blocks(forward)), randn(4, 64)
    model(x)
    ours = model(x)
    for pair in zip(ours, forward(None, x), strict=True):
        assert_identical(*pair)
    assert ours[0].data_ptr() != ours[1].data_ptr()
    assert counts(model)
