"""A region whose trace does not pay for its guards runs its own code."""

import itertools
import types

import pytest
import torch

import portable_fusions as pf
from portable_fusions.regions import paying, pieces
from tests.support.checks import assert_identical, calls
from tests.support.programs import blocks, glu

pytestmark = pytest.mark.usefixtures("unprobed")


@pytest.mark.parametrize("is_slower", [False, True])
def test_a_small_trace_stays_only_if_it_wins_its_race(is_slower, randn, monkeypatch):
    ticks = itertools.count()  # by which the trace, whose start is on the other clock, takes ±1000
    monkeypatch.setattr(paying, "time", types.SimpleNamespace(perf_counter=lambda: next(ticks)))
    start = -1000 if is_slower else 1000
    monkeypatch.setattr(pieces, "time", types.SimpleNamespace(perf_counter=lambda: start))
    monkeypatch.setattr(paying, "WARM", 2)
    model, x = pf.patch(blocks(lambda m, x: glu(x))), randn(4, 64)
    for _ in range(30):
        assert_identical(model(x), glu(x))
    with calls() as made:
        model(x)
    assert [kernel for kernel, _ in made] == ([] if is_slower else ["silu_mul"])


def test_one_op_alone_is_traced_only_when_it_is_large(randn, monkeypatch):
    monkeypatch.setattr(paying, "_FEWEST_ELEMENTS", 1000)
    x = randn(32, 64)
    norm = pf.patch(torch.nn.LayerNorm(64).to(x).requires_grad_(False))
    for rows, kernels in ((2, []), (32, ["layer_norm"])):
        norm(x[:rows])
        with calls() as made:
            norm(x[:rows])
        assert [kernel for kernel, _ in made] == kernels
