"""Norms and rotations of attention heads, in each model's spelling, and their concatenation."""

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from tests.support.checks import DTYPES, thorough
from tests.support.fusing import check, launches, warm_call
from tests.support.passes import needs_fused_rms_norm

pytestmark = pytest.mark.usefixtures("cuda_order")
HEAD = 64
every_dtype = pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(*DTYPES[1:])], ids=str)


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
    "function",
    [
        lambda x, w, c, s: rope(x, c, s),
        lambda x, w, c, s: sliced_rope(x, c.to(x.dtype), s.to(x.dtype)),
        lambda x, w, c, s: strided_rope(x, c, s),
        lambda x, w, c, s: complex_rope(x, as_turns(c)),
        lambda x, w, c, s: rope(norm(x, w), c, s),
        lambda x, w, c, s: cast_norm(x.transpose(1, 2), w),
        lambda x, w, c, s: llama_norm(x, w),
        lambda x, w, c, s: complex_rope(cast_norm(x, w), as_turns(c)),
    ],
)
def test_each_models_spelling_is_one_kernel(function, args):
    assert len(launches(function, args)) == 1


@needs_fused_rms_norm
@pytest.mark.parametrize("heads", [3, *thorough(600)])
def test_a_norm_that_is_used_twice_is_written_by_the_same_kernel(heads, args, randn):
    def function(x, w, c, s):
        normed = norm(x, w)
        return normed, rope(normed, c, s)

    assert launches(function, (randn(2, 7, heads, HEAD), *args[1:])) == ["rms_norm_neg_mul_add"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("width", "is_one_pass"), [(64, True), (128, True), (98, False)])
@pytest.mark.thorough
def test_a_cast_norm_is_exact_for_any_number_of_rows(width, is_one_pass, randn):
    fused = pf.fuse(cast_norm)
    for rows in (1, 2, 5, 9, 16, 700):
        operands = randn(1, rows, width), randn(width)
        check(fused, cast_norm, operands)
        kernels = [kernel for kernel, _ in check(fused, cast_norm, operands)]
        assert kernels
        assert all(kernels)
        assert not is_one_pass or kernels == ["pow_mean_add_rsqrt_mul"]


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
        lambda x, w, c, s: F.rms_norm(x, (3, HEAD), x[0, 0], 1e-6) * w,
        read_before_filled,
    ],
)
def test_other_arithmetic_keeps_its_own_bits(function, args):
    assert any(kernel for kernel, _ in warm_call(function, args))


def joint(x, w, c, s):
    return rope(torch.cat([norm(x[:, :2], w), norm(x[:, 2:], w + 1)], dim=1), c, s)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("count", "function"),
    [
        (2, joint),
        (2, lambda x, w, c, s: joint(x, w, c[:, :1], s[:, :1])),
        (2, lambda x, w, c, s: rope(torch.cat([x, x + 1], 2), c, s)),
        (2, lambda x, w, c, s: torch.cat([cast_norm(t.transpose(1, 2), w) for t in (x, -x)], 2)),
        (3, lambda x, w, c, s: torch.cat([x, F.gelu(x, approximate="tanh"), x[..., :8]], dim=-1)),
        (2, lambda x, w, c, s: torch.cat([F.gelu(x), x])),
    ],
)
def test_parts_are_written_where_they_belong_by_at_most_a_launch_each(
    count, function, dynamic, args
):
    assert 0 < len(launches(function, args, dynamic)) <= count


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
def test_a_concatenation_whose_parts_are_awkward_or_needed_again(function, args):
    assert any("mul_add" in (kernel or "") for kernel, _ in warm_call(function, args))
