"""Each primitive has eager's bits in a kernel, on probes and on special values."""

import math

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions.compiler import primitives
from portable_fusions.runtime.fused import Fused
from tests.support.checks import assert_identical, thorough

SPECIALS = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 1e-40, 6e-8, 65504.0, 0.3, -2.5]
OF_FLOATS = [
    *("x + y", "x - y", "x * y", "x / y", "-x", "x.abs()", "x + 1", "x + 0.1", "0.1 - x"),
    *("x * 0.3", "x / 3", "3 / x", "torch.add(x, y, alpha=0.3)", "torch.sub(x, y, alpha=0.3)"),
    *("torch.rsub(x, y, alpha=0.3)", "torch.addcmul(x, y, z)", "torch.addcmul(x, y, z, value=3)"),
    *("torch.lerp(x, y, 0.3)", "torch.lerp(x, y, 0.7)", "torch.lerp(x, y, z)"),
    *(f"x ** {power}" for power in (1, 2, 3, 0.5, -0.5, -1, -2)),
    *(f"x.{name}()" for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "sqrt", "rsqrt")),
    *("x.sigmoid()", "F.silu(x)", "F.gelu(x, approximate='tanh')", "F.relu(x)", "F.mish(x)"),
    *("F.leaky_relu(x, 0.2)", "F.softplus(x)", "F.softplus(x, 2.0, 5.0)"),
    *("x.clamp(-1, 0.3)", "x.clamp(min=0.3)", "x.clamp_max(-0.0)", "x.clamp(y, z)"),
    *("torch.maximum(x, y)", "torch.minimum(x, y)"),
    *(f"x {sign} {other}" for sign in ("<", "<=", ">", ">=", "==", "!=") for other in ("y", 0.3)),
    *("torch.logical_and(x, y)", "torch.logical_or(x, y)", "torch.logical_xor(x, y)"),
    *("torch.logical_not(x)", "torch.where(x > y, y, z)", "torch.where(x > y, 0.3, z)"),
    *("x.masked_fill(y > z, -math.inf)", "x.int()", "x.to(torch.uint8)", "x.bool()"),
    *("x.half().bfloat16()", "x + y[0, 0].float()", "x.float() * y.long()"),
    "x.half().int() - y.half()",  # an infinity stays one, although no integer holds it
]
OF_16_BITS = ["F.gelu(x)", "x.erf()", "x ** 1.3"]
OF_INTEGERS = [
    *("x + y", "x - 3", "3 - x", "x * y", "-x", "x.abs()", "x ** 2", "x ** 3", "x / y", "x * 0.5"),
    *("torch.add(x, y, alpha=3)", "torch.sub(x, y, alpha=3)", "F.relu(x)", "x.clamp(-3, 5)"),
    *("x & y", "x | y", "x ^ y", "~x", "x < y", "x >= 0.5", "torch.maximum(x, y)", "x.half()"),
    *(
        "~(x > 0) | (y > 0) & (z > 0)",
        "(x > 0) * (y > 0) + (z > 0)",
        "(x > 0).sum(-1)",
        "x.amax(-1)",
        "(x == x).tanh()",  # which a compiler could work out itself
    ),
]


def check(expression, *tensors):
    function = eval(f"lambda x, y, z: {expression}", {"torch": torch, "F": F, "math": math})
    fused = Fused("primitive", function)
    with pf.mode("auto", strict=True):
        assert_identical(fused(tensors), function(*tensors))
    plan = fused.plan(tensors)
    assert (len(plan.launches), plan.decision.reason) == (
        1,
        "verified identical to eager on this device",
    )


def every_combination(dtype, device):
    specials = torch.tensor(SPECIALS, device=device).to(dtype)
    return [
        each.reshape(-1, 144).clone() for each in torch.meshgrid(*[specials] * 3, indexing="ij")
    ]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *thorough(torch.float16, torch.float32)], ids=str
)
@pytest.mark.parametrize("expression", OF_FLOATS)
def test_of_floats(expression, dtype, device):
    check(expression, *every_combination(dtype, device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("expression", OF_16_BITS)
def test_of_every_16_bit_value(expression, dtype, device):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    check(expression, values, values, values)


@pytest.mark.parametrize("dtype", [torch.int32, *thorough(torch.int8, torch.int64)], ids=str)
@pytest.mark.parametrize("expression", OF_INTEGERS)
def test_of_integers(expression, dtype, device):
    generator = torch.Generator(device).manual_seed(0)
    check(
        expression,
        *torch.randint(-100, 100, (3, 5, 64), generator=generator, device=device).to(dtype),
    )


@pytest.mark.parametrize(("dtype", "bit"), [(torch.int32, 30), (torch.int64, 62)], ids=str)
def test_an_integer_reaches_bf16_by_way_of_fp32(dtype, bit, device):
    x = torch.full((4, 64), 2**bit + 2 ** (bit - 8) + 1, dtype=dtype, device=device)
    assert x.bfloat16()[0, 0].item() == 2**bit  # and not the nearest
    check("x.bfloat16()", x, x, x)


def test_complex_product(randn):
    x, y = (torch.view_as_complex(randn(5, 32, 2).float()) for _ in range(2))
    check("torch.view_as_real(x * y)", x, y, y)


@pytest.mark.parametrize("width", [3, 96, 384, *thorough(20, 128, 64, 1152, 4096, 12288)])
@pytest.mark.parametrize("rows", [17, *thorough(1, 3, 9)])
@pytest.mark.parametrize(
    "expression",
    [
        *(
            "x.sum(-1)",
            "x.float().sum(-1)",
            "x.mean(-1, keepdim=True)",
            "x.mean(-1, dtype=torch.float32)",
        ),
        *("x.clamp(max=0).mul(y).amax(-1)", "x.float().norm(dim=-1)", "F.normalize(x, dim=-1)"),
    ],
)
def test_reductions(expression, rows, width, randn):
    check(expression, randn(rows, width), randn(rows, width).abs().sign(), randn(width))


@pytest.mark.parametrize("width", [64, 1152, *thorough(4, 768, 5120, 16384)])
@pytest.mark.parametrize(
    "expression",
    [
        *("F.layer_norm(x, x.shape[-1:])", "F.layer_norm(x, x.shape[-1:], y)"),
        *("F.layer_norm(x, x.shape[-1:], y, z)", "F.rms_norm(x, x.shape[-1:])"),
        "F.rms_norm(x, x.shape[-1:], y, 1e-5)",
    ],
)
def test_norms(expression, width, randn):
    check(expression, randn(3, width), randn(width), randn(width))


def test_a_new_primitive_is_one_row(fused, randn, monkeypatch):
    from portable_fusions.compiler import lowering

    def function(x):
        return F.hardtanh(x, -0.5, 2.0) * x

    assert fused(function, randn(4, 64)).kernel == "mul"
    row = primitives.row("hardtanh", "smaller(larger({self}, {min_val}), {max_val})")
    monkeypatch.setitem(primitives.BY_NAME, "hardtanh", [row])
    monkeypatch.setitem(lowering.LOWERINGS, "hardtanh", lowering.LOWERINGS["add"])
    assert fused(function, randn(4, 64)).kernel == "hardtanh_mul"


def test_a_function_that_no_spelling_matches_comes_from_a_table(fused, randn, checks, monkeypatch):
    monkeypatch.setitem(primitives.BY_NAME, "sin", [primitives.row("sin", "lib.cos({self})")])
    assert "looked_up" in fused(lambda x: x.sin() * x, randn(4, 64)).source
    decision = fused(lambda x: x.sin() * x + 2, randn(4, 64).float(), leaves_out="sin: no formula")
    assert decision.kernel == "mul_add"
