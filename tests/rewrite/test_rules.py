"""The rewriter replaces exactly the chains that it should."""

import pytest
import torch
import torch.nn.functional as F

from portable_fusions.rewrite.backend import compile_graph
from tests.support.checks import DTYPES, assert_identical, calls
from tests.support.rewriting import rewritten

WIDTH = 512


def norm(x, **options):
    return F.layer_norm(x, (WIDTH,), **options)


@pytest.fixture
def args(randn, unprobed):
    return randn(2, 5, WIDTH), randn(2, 1, WIDTH), randn(2, 5, WIDTH)


def chunked(x, a, b):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


MATCHES = [
    ("layer_norm_modulate", lambda x, a, b: norm(x) * (1 + a) + b),
    ("layer_norm_modulate", lambda x, a, b: b + (a + 1.0) * norm(x, eps=1e-3)),
    ("layer_norm_modulate", lambda x, a, b: norm(x) * (1 + a[:, 0][:, None]) + b[:, :1]),
    ("gated_residual", lambda x, a, b: x + a * b),
    ("gated_residual", lambda x, a, b: torch.add(b.mul(a), x)),
    ("packed_swiglu", lambda x, a, b: F.silu(x[..., :256]) * x[..., 256:]),
    ("packed_swiglu", chunked),
    ("swiglu", lambda x, a, b: b * F.silu(x)),
    ("swiglu", lambda x, a, b: F.silu(x[..., 256:]) * x[..., :256]),  # the gate comes second
    ("swiglu", lambda x, a, b: F.silu(x[..., :256]) * b[..., 256:]),
    ("swiglu", lambda x, a, b: F.silu(x[..., :128]) * x[..., 128:256]),
    ("swiglu", lambda x, a, b: F.silu(x[:1, :, :256]) * x[1:, :, 256:]),
]


@pytest.mark.parametrize(("op", "function"), MATCHES)
def test_a_chain_becomes_its_op(op, function, args):
    outcome = rewritten(function, args)
    assert (outcome.chains, outcome.unmatched) == ({op: 1}, {})


@pytest.mark.parametrize(
    "normed",
    [
        lambda x, a: norm(x, weight=a[0, 0]),
        lambda x, a: F.layer_norm(x, (5, WIDTH)),
        lambda x, a: norm(x.float()).to(x.dtype),
    ],
)
def test_after_another_norm_only_the_modulation_is_fused(normed, args):
    outcome = rewritten(lambda x, a, b: normed(x, a) * (1 + a) + b[:, :1], args)
    assert outcome.chains == {"modulate": 1}
    assert outcome.unmatched == {"layer_norm: no rule matches the arithmetic around it": 1}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("layer_norm_modulate_fp32", lambda x, a, b: (norm(x.float()) * (1 + a) + a).type_as(x)),
        ("gated_residual_fp32", lambda x, a, b: (x.float() + b * a).type_as(x)),
        ("gated_residual_fp32", lambda x, a, b: (x.float() + b.float() * a).to(x.dtype)),
    ],
)
def test_a_chain_in_fp32(op, function, args):
    x, a, b = args
    assert rewritten(function, (x, a.float() / 3, b)).chains == {op: 1}


def test_a_scalar_gate_in_fp32_promotes_only_what_is_widened(args):
    x, a, b = args
    gate = a[0, 0, 0].float() / 3
    for function in (
        lambda x, gate, b: (x.float() + b.float() * gate).to(x.dtype),
        lambda x, gate, b: (x.float() + b * gate).to(x.dtype),
    ):
        compiled = torch.compile(function, backend=compile_graph)
        assert_identical(compiled(x, gate, b), function(x, gate, b))


def residual_then_norm(x, a, b):
    x = x + a * b
    return x, norm(x) * (1 + a) + b


def residual_used_first(x, a, b):
    x = x + a * b
    return x, norm(x) * (1 + (x - b)) + b


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_residual_joins_the_norm_after_it(args):
    assert rewritten(residual_then_norm, args).chains == {"residual_layer_norm_modulate": 1}


def test_a_residual_that_is_needed_earlier_stays_apart(args):
    chains = rewritten(residual_used_first, args).chains
    assert chains == {"gated_residual": 1, "layer_norm_modulate": 1}


def test_without_a_joint_kernel_the_two_still_run_fused(args, use_ladders, default_backend):
    use_ladders(**{**default_backend.ladders, "residual_layer_norm_modulate": ()})
    with calls() as made:
        rewritten(residual_then_norm, args)
    assert [kernel.split(".")[0] for kernel, _ in made] == ["gated_residual", "layer_norm_modulate"]


def test_symbolic_sizes(args):
    def function(x, a, b):
        return chunked(x + a * b, a, b)

    assert rewritten(function, args, dynamic=True).chains == {
        "gated_residual": 1,
        "packed_swiglu": 1,
    }


NEAR_MISSES = [
    lambda x, a, b: norm(x) * (2 + a) + b[:, :1],
    lambda x, a, b: norm(x) * (1 + a) - b,
    lambda x, a, b: torch.add(x, a * b, alpha=2),
    lambda x, a, b: F.gelu(x, approximate="tanh"),  # alone, it is one kernel in eager too
    lambda x, a, b: torch.cat([F.gelu(x), b]),
    lambda x, a, b: x + 0.5 * b,
    lambda x, a, b: x * a + b * a,
    lambda x, a, b: x.long() + a.long() * b.long(),
    lambda x, a, b: F.silu(x, inplace=True) * b + 1,
    lambda x, a, b: F.silu(x) * 2,
    lambda x, a, b: (y := F.silu(x)) * y,
    lambda x, a, b: (y := a * b) + y,
]


@pytest.mark.parametrize("function", NEAR_MISSES)
def test_other_arithmetic_is_left_alone(function, args):
    assert not rewritten(function, args).chains


def shared_intermediate(x, a, b):
    activation = F.silu(x)
    return activation * b - activation


def written_in_between(x, a, b):
    activation = F.silu(x)
    x[0].zero_()
    return activation * b


def autocast_in_between(x, a, b):
    with torch.autocast(x.device.type, torch.bfloat16):
        activation = F.silu(x)
    return activation * b


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (shared_intermediate, "used elsewhere"),
        (written_in_between, "may write in place"),
        (autocast_in_between, "in the middle of the chain"),
        (lambda x, a, b: b[:, :2].transpose(0, 1) * F.silu(x[:, :2]), "transposed"),
        (NEAR_MISSES[0], "no rule matches"),
    ],
)
def test_a_refused_chain_has_a_reason(function, why, args):
    outcome = rewritten(function, args)
    assert not outcome.chains
    assert why in next(iter(outcome.unmatched))
