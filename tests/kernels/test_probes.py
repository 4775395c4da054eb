"""The probes of the norms and rotations catch a kernel with another order or other roundings."""

import dataclasses

import pytest
import torch

from portable_fusions import dispatch
from portable_fusions.ops import OPS, probes
from tests.support.checks import DTYPES, assert_identical

pytest.importorskip("triton")

from portable_fusions.kernels import heads
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.orders import MeanOrder, NormOrder

BY_NAME = {op.name: op for op in OPS}


def assert_retired(op, randn, *, by, tokens=1, width=128):
    tensors, scalars = op.example(randn, tokens, width)
    with pytest.warns(RuntimeWarning, match=f"is retired .* {by}"):
        result = dispatch.run(op, tensors, scalars)
    assert_identical(result, op.eager(*tensors, *scalars))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "turn"), [("rms_norm", "none"), ("rms_norm_rope", "full")])
def test_another_summation_order(name, turn, use_ladders, checks, randn):
    wrong = heads.one_pass(name, Tuning(1024, 4), "fused", turn, NormOrder(threads=128, lanes=16))
    use_ladders(**{name: (wrong,)})
    assert_retired(BY_NAME[name], randn, by="probe")


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize(("rows", "taken_for"), [(1, 4), (8, 16), (16, 8)])
def test_the_order_of_mean_for_another_row_count(rows, taken_for, checks, monkeypatch, randn):
    monkeypatch.setattr(probes, "_MOST_PIECES", 64)
    tree = MeanOrder.tree
    monkeypatch.setattr(
        MeanOrder, "tree", lambda o, n, width: (tree(o, taken_for, width)[0], tree(o, n, width)[1])
    )
    assert_retired(BY_NAME["llama_rms_norm"], randn, by="probe", tokens=rows, width=1024)


def in_double(x, cos, sin):
    """A rotation whose products are not rounded, as an FMA leaves one of them."""
    turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    return (x.double() * cos + turned.float() * sin).float().to(x.dtype)


def other_fma(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(turns * pairs).flatten(-2).to(x.dtype)


def modulated_with_fma(x, scale, shift, eps):
    normed = torch.nn.functional.layer_norm(x.float(), x.shape[-1:], eps=eps)
    return (normed.double() * (1 + scale) + shift).float().to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("name", "eager"),
    [
        ("rope", in_double),
        ("complex_rope", other_fma),
        ("layer_norm_modulate_fp32", modulated_with_fma),
        ("gated_residual_fp32", lambda x, g, y: (x + g.double() * y).float().to(x.dtype)),
    ],
)
def test_an_eager_that_places_an_fma_elsewhere(name, eager, checks, randn):
    assert_retired(dataclasses.replace(BY_NAME[name], eager=eager), randn, by="probe outputs")
