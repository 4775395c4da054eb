"""Chains as models spell them, and their near misses: each is exact, in the fewest launches."""

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from tests.support.checks import DTYPES, thorough
from tests.support.fusing import launches, warm_call

WIDTH = 512


def norm(x, **options):
    return F.layer_norm(x, (WIDTH,), **options)


@pytest.fixture
def args(randn, unprobed):
    return randn(2, 5, WIDTH), randn(2, 1, WIDTH), randn(2, 5, WIDTH)


def chunked(x, a, b):
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def shared_intermediate(x, a, b):
    activation = F.silu(x)
    return activation * b - activation


@pytest.mark.parametrize(
    ("kernel", "function"),
    [
        ("mul_add", lambda x, a, b: x + a * b),
        ("mul_add", lambda x, a, b: torch.add(b.mul(a), x)),
        ("mul_add", lambda x, a, b: torch.add(x, a * b, alpha=2)),
        ("mul_add", lambda x, a, b: x + 0.5 * b),
        ("mul_add", lambda x, a, b: x * a + b * a),
        ("mul_add", lambda x, a, b: (y := a * b) + y),
        ("mul_add", lambda x, a, b: x.long() + a.long() * b.long()),
        ("silu_mul", lambda x, a, b: F.silu(x[..., :256]) * x[..., 256:]),
        ("silu_mul", chunked),
        ("silu_mul", lambda x, a, b: b * F.silu(x)),
        ("silu_mul", lambda x, a, b: F.silu(x[..., 256:]) * x[..., :256]),
        ("silu_mul", lambda x, a, b: F.silu(x[..., :256]) * b[..., 256:]),
        ("silu_mul", lambda x, a, b: F.silu(x[..., :128]) * x[..., 128:256]),
        ("silu_mul", lambda x, a, b: F.silu(x[:1, :, :256]) * x[1:, :, 256:]),
        ("silu_mul", lambda x, a, b: b[:, :2].transpose(0, 1) * F.silu(x[:, :2])),
        ("silu_mul", lambda x, a, b: F.silu(x) * 2),
        ("silu_mul", lambda x, a, b: (y := F.silu(x)) * y),
        ("silu_mul_sub", shared_intermediate),
        ("silu_mul_add", lambda x, a, b: F.silu(x, inplace=True) * b + 1),
        ("gelu", lambda x, a, b: F.gelu(x, approximate="tanh")),
    ],
)
def test_a_pointwise_chain_is_one_kernel_named_after_its_steps(kernel, function, args):
    assert launches(function, args) == [kernel]


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: norm(x) * (1 + a) + b,
        lambda x, a, b: b + (a + 1.0) * norm(x, eps=1e-3),
        lambda x, a, b: norm(x) * (1 + a[:, 0][:, None]) + b[:, :1],
        lambda x, a, b: norm(x) * (2 + a) + b[:, :1],
        lambda x, a, b: norm(x) * (1 + a) - b,
        lambda x, a, b: norm(x, weight=a[0, 0]) * (1 + a) + b[:, :1],
        lambda x, a, b: norm(x.float()).to(x.dtype) * (1 + a) + b[:, :1],
    ],
)
def test_a_norm_and_its_modulation_are_one_kernel(function, args):
    [kernel] = launches(function, args)
    assert "layer_norm" in kernel


def test_a_norm_over_two_axes_costs_at_most_that_step(args):
    made = warm_call(lambda x, a, b: F.layer_norm(x, (5, WIDTH)) * (1 + a) + b[:, :1], args)
    [(kernel, reason)] = made
    assert "mul" in kernel
    assert "layer_norm" in kernel + reason


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (norm(x.float()) * (1 + a) + a).type_as(x),
        lambda x, a, b: (x.float() + b * a).type_as(x),
        lambda x, a, b: (x.float() + b.float() * a).to(x.dtype),
    ],
)
def test_a_chain_in_fp32(function, args):
    x, a, b = args
    assert len(launches(function, (x, a.float() / 3, b))) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, gate, b: (x.float() + b.float() * gate).to(x.dtype),
        lambda x, gate, b: (x.float() + b * gate).to(x.dtype),
    ],
)
def test_a_scalar_gate_in_fp32_promotes_only_what_is_widened(function, args):
    x, a, b = args
    assert launches(function, (x, a[0, 0, 0].float() / 3, b)) == ["mul_add"]


def residual_then_norm(x, a, b):
    x = x + a * b
    return x, norm(x) * (1 + a) + b


def residual_used_twice(x, a, b):
    x = x + a * b
    return x, norm(x) * (1 + (x - b)) + b


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(*DTYPES[1:])], ids=str)
@pytest.mark.parametrize("function", [residual_then_norm, residual_used_twice])
def test_a_residual_joins_the_norm_after_it(function, args):
    [kernel] = launches(function, args)
    assert kernel.startswith("mul_add_layer_norm")


@pytest.mark.usefixtures("unsearched")
def test_without_the_norms_order_the_steps_around_it_still_fuse(args, change_registry):
    change_registry(layer_norms=())
    with pf.mode("auto", strict=True):
        made = warm_call(residual_then_norm, args)
    assert sorted(kernel for kernel, _ in made) == ["add_mul", "mul_add"]
    assert all("layer_norm: " in reason for _, reason in made)


def test_symbolic_sizes(args):
    def function(x, a, b):
        return chunked(x + a * b, a, b)

    assert launches(function, args, dynamic=True) == ["mul_add_silu"]


def written_in_between(x, a, b):
    activation = F.silu(x)
    x[0].zero_()
    return activation * b


def written_by_an_eager_op_in_between(x, a, b):
    activation = F.silu(x)
    x.cumsum_(0)
    return activation * b + x


def autocast_in_between(x, a, b):
    with torch.autocast(x.device.type, torch.bfloat16):
        activation = F.silu(x)
    return activation * b


@pytest.mark.parametrize(
    "function", [written_in_between, written_by_an_eager_op_in_between, autocast_in_between]
)
def test_no_step_moves_past_a_write_or_a_change_of_setting(function, args):
    assert any("silu" in kernel for kernel in launches(function, args))
