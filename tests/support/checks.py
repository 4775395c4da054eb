"""Expected values, written out again here so that the tests do not trust the library's own."""

import contextlib
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions.runtime import obstacles

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
EAGER = {
    pf.swiglu: lambda gate, up: F.silu(gate) * up,
    pf.packed_swiglu: lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    pf.gated_residual: lambda x, gate, update: x + gate * update,
    pf.layer_norm_modulate: lambda x, scale, shift, eps=1e-6: (
        F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift
    ),
}
OPS = list(EAGER)  # those that take operands of any one shape
KERNELS = dict(zip(OPS, ["silu_mul", "silu_mul", "mul_add", "layer_norm_add_mul"], strict=True))
EAGER[pf.linear_swiglu] = lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up)


def thorough(*values):
    """Parameters that the quick run leaves out. A tuple holds several."""
    rows = (each if type(each) is tuple else (each,) for each in values)
    return [pytest.param(*row, marks=pytest.mark.thorough) for row in rows]


def arguments(op, make, *shape):
    """Typical arguments for a result of this shape, with per-batch gates and modulation."""
    *outer, width = shape
    per_batch = (*outer[:-1], 1, width) if outer else (width,)
    shapes = {
        pf.swiglu: [shape, shape],
        pf.packed_swiglu: [(*outer, 2 * width)],
        pf.gated_residual: [shape, per_batch, shape],
        pf.layer_norm_modulate: [shape, per_batch, per_batch],
    }
    return [make(*each) for each in shapes[op]]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert int(((actual != expected) & numbers).sum()) == 0
    assert int(((actual.signbit() != expected.signbit()) & numbers).sum()) == 0


def assert_identical(actual, expected):
    assert_same_bits(actual, expected)
    assert actual.stride() == expected.stride()


def counts(model=None):
    rows = pf.report(model).to_dict()["calls"]
    return Counter({(row["op"], row["kernel"], row["reason"]): row["count"] for row in rows})


@contextlib.contextmanager
def calls():
    """Collects ``(kernel, reason)`` for each call made inside, from the public report."""
    before, made = counts(), []
    yield made
    for key, count in counts().items():
        made += [key[1:]] * (count - before.get(key, 0))


def run(case, *tensors):
    """The results of one of the named cases, as a tuple even if there is one."""
    assert obstacles.present() is None
    results = case.fused(tensors, case.numbers)
    return results if isinstance(results, tuple) else (results,)


def assert_fused(op, *args, kernel=None, **kwargs):
    """The op equals its expression, and a kernel made it so."""
    with calls() as made:
        result = op(*args, **kwargs)
    [(ran, reason)] = made
    assert ran is not None, reason
    assert kernel in (None, ran, ran.rpartition(".")[2]), (ran, reason)
    assert_identical(result, EAGER[op](*args, **kwargs))
    return reason


def assert_eager(op, *args, because, **kwargs):
    with calls() as made:
        result = op(*args, **kwargs)
    [(ran, reason)] = made
    assert ran is None
    assert because in reason
    assert_identical(result, EAGER[op](*args, **kwargs))
    return result
