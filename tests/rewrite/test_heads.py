"""Norms and rotations of attention heads, in each model's spelling, and their concatenation."""

import pytest
import torch
import torch.nn.functional as F

from portable_fusions import dispatch
from portable_fusions.ops.rms_norm import CAST_RMS_NORM
from tests.support.checks import DTYPES, assert_identical, calls
from tests.support.rewriting import rewritten

HEAD = 64
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture
def args(randn, unprobed):
    """Heads, a weight, and tables in which no two values agree."""
    tables = randn(2, 1, 7, 1, HEAD).float().sin()
    return randn(2, 7, 3, HEAD), randn(HEAD), *tables


def rope(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def sliced_rope(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).view(x.shape)
    return (sin * turned.float() + cos * x.float()).type_as(x)


def strided_rope(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(x)


def as_turns(cos):
    return torch.view_as_complex(cos.unflatten(-1, (-1, 2)))


def complex_rope(x, turns, swap=False):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(turns * pairs if swap else pairs * turns).flatten(3).type_as(x)


def norm(x, weight):
    return F.rms_norm(x, (HEAD,), weight, 1e-6)


def cast_norm(x, weight, power=2):
    variance = x.to(torch.float32).pow(power).mean(-1, keepdim=True)
    return (x * torch.rsqrt(variance + 1e-6)).to(weight.dtype) * weight


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


@every_dtype
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("rope", lambda x, w, c, s: rope(x, c, s)),
        ("rope", lambda x, w, c, s: sliced_rope(x, c.to(x.dtype), s.to(x.dtype))),
        ("strided_rope", lambda x, w, c, s: strided_rope(x, c, s)),
        ("complex_rope", lambda x, w, c, s: complex_rope(x, as_turns(c))),
        ("rms_norm_rope", lambda x, w, c, s: rope(norm(x, w), c, s)),
        ("cast_rms_norm", lambda x, w, c, s: cast_norm(x.transpose(1, 2), w)),
        ("cast_rms_norm", lambda x, w, c, s: llama_norm(x, w)),
        (
            "cast_rms_norm_complex_rope",
            lambda x, w, c, s: complex_rope(cast_norm(x, w), as_turns(c)),
        ),
    ],
)
def test_a_chain_becomes_its_op(op, function, args):
    assert rewritten(function, args).chains == {op: 1}


@pytest.mark.usefixtures("cuda_order")
def test_a_norm_that_is_used_twice_runs_apart_and_is_fused_only_if_large(args, randn):
    def function(x, w, c, s):
        normed = norm(x, w)
        return normed, rope(normed, c, s)

    assert rewritten(function, args).chains == {"rope": 1}
    large = (randn(2, 7, 600, HEAD), *args[1:])
    assert rewritten(function, large).chains == {"rms_norm": 1, "rope": 1}


@pytest.mark.usefixtures("cuda_order")
@every_dtype
@pytest.mark.parametrize(("width", "rung"), [(64, "one"), (128, "one"), (98, "two")])
@pytest.mark.thorough
def test_a_cast_norm_is_exact_for_any_number_of_rows(width, rung, randn):
    with calls() as made:
        for rows in (1, 2, 5, 9, 16, 700):
            x, weight = randn(1, rows, width), randn(width)
            result = dispatch.run(CAST_RMS_NORM, (x, weight), (1e-6,))
            assert_identical(result, cast_norm(x, weight))
    assert {kernel for kernel, _ in made} == {f"cast_rms_norm.{rung}_pass"}


def turned_by(x, c, s, halves):
    return (x.float() * c + torch.stack(halves, -1).flatten(3).float() * s).to(x.dtype)


def read_before_filled(x, w, c, s):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * c[..., 0::2] - x[..., 1::2] * s[..., 1::2]
    early = out[..., 0::2] + 1
    out[..., 1::2] = x[..., 0::2] * s[..., 1::2] + x[..., 1::2] * c[..., 0::2]
    return out, early


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, c, s: turned_by(x, c, s, [x[..., 1::2], -x[..., 0::2]]),
        lambda x, w, c, s: turned_by(x, c, s, [-x[..., 0::2], x[..., 1::2]]),
        lambda x, w, c, s: turned_by(x, c, s, [-x[..., 32:], x[..., :32]]),
        lambda x, w, c, s: turned_by(x, c, s, [-x.flip(0)[..., 1::2], x[..., 0::2]]),
        lambda x, w, c, s: rope(x[:, :1], c, s),  # the tables enlarge x
        lambda x, w, c, s: rope(x, c.double(), s.double()),
        lambda x, w, c, s: strided_rope(x, c.to(x.dtype), s.to(x.dtype)),
        lambda x, w, c, s: complex_rope(x, as_turns(c), swap=True),
        lambda x, w, c, s: cast_norm(x, w.float()),
        lambda x, w, c, s: cast_norm(x, w, power=4),
        lambda x, w, c, s: cast_norm(x, x[0]),
        lambda x, w, c, s: F.rms_norm(x, (3, HEAD), x[0, 0], 1e-6),
        read_before_filled,
    ],
)
def test_other_arithmetic_is_left_alone(function, args):
    assert not rewritten(function, args).chains


def joint(x, w, c, s):
    return rope(torch.cat([norm(x[:, :2], w), norm(x[:, 2:], w + 1)], dim=1), c, s)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("chains", "function"),
    [
        ({"rms_norm_rope": 2}, joint),
        ({"rms_norm_rope": 2}, lambda x, w, c, s: joint(x, w, c[:, :1], s[:, :1])),
        ({"rope": 2}, lambda x, w, c, s: rope(torch.cat([x, x + 1], 2), c, s)),
        (
            {"cast_rms_norm": 2},
            lambda x, w, c, s: torch.cat([cast_norm(t.transpose(1, 2), w) for t in (x, -x)], 2),
        ),
        (
            {"copy": 2, "gelu_tanh": 1},
            lambda x, w, c, s: torch.cat([x, F.gelu(x, approximate="tanh"), x[..., :8]], dim=-1),
        ),
    ],
)
def test_parts_are_written_where_they_belong(chains, function, dynamic, args):
    outcome = rewritten(function, args, dynamic)
    assert outcome.chains == chains
    assert "torch.cat" not in outcome.code


def part_used_again(x, w, c, s):
    part = rope(x, c, s)
    return torch.cat([part, x], 1), part


def operand_written_before_the_concatenation(x, w, c, s):
    part = rope(x, c, s)
    x.mul_(2)
    return torch.cat([part, x], 1)


def whole_used_again(x, w, c, s):
    whole = torch.cat([x[:, :2], x[:, 2:] + 1], 1)
    return whole, rope(whole, c, s)


@pytest.mark.parametrize(
    "function",
    [
        part_used_again,
        operand_written_before_the_concatenation,
        whole_used_again,
        lambda x, w, c, s: torch.cat([rope(x, c, s)] * 2),
        lambda x, w, c, s: torch.cat([rope(x, c, s), x.float()]),
        lambda x, w, c, s: torch.cat([rope(x, c, s), x.new_empty(0)]),
        lambda x, w, c, s: rope(torch.cat([x[..., :3], x[..., 3:] + 1], -1), c, s),
    ],
)
def test_a_concatenation_that_is_needed_stays(function, args):
    outcome = rewritten(function, args)
    assert outcome.chains == {"rope": 1}
    assert "torch.cat" in outcome.code
