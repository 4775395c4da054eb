"""``rms_norm_rope`` equals diffusers' own QK-norm and rotation, and a kernel did the work."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb

import portable_fusions as pf
from portable_fusions import compat
from tests.support.checks import DTYPES, assert_identical, assert_same_bits, calls, thorough
from tests.support.passes import (
    assert_all_fused,
    assert_one_pass,
    assert_partly_fused,
    needs_fused_rms_norm,
)

pytestmark = pytest.mark.usefixtures("unprobed")


def expected(x, weight, cos, sin, eps=1e-6):
    normed = F.rms_norm(x, x.shape[-1:], weight, eps)
    if cos.ndim == 2:
        return apply_rotary_emb(normed, (cos, sin), sequence_dim=1)
    samples = zip(normed.split(1), cos, sin, strict=True)
    return torch.cat([apply_rotary_emb(one, tables, sequence_dim=1) for one, *tables in samples])


@pytest.fixture
def make(randn):
    def make(batch=2, tokens=5, heads=3, width=128, tables=()):
        """The keys of a packed projection, and the other arguments."""
        x = randn(batch, tokens, 3 * heads * width).chunk(3, -1)[1].unflatten(-1, (heads, width))
        cos, sin = randn(2, *tables, tokens, width).float().sin()
        return x, randn(width), cos, sin

    return make


def check(*args, **options):
    """Returns the result, and the call that was counted."""
    with calls() as made:
        result = pf.rms_norm_rope(*args, **options)
    [(kernel, reason)] = made
    assert kernel is not None, reason
    assert pf.explain(pf.rms_norm_rope, *args, **options).kernel == kernel
    options.pop("out", None)
    assert_same_bits(result, expected(*args, **options))
    return result, made


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(*DTYPES[1:])], ids=str)
@pytest.mark.parametrize("width", [8, 96, 128, *thorough(64, 256, 388, 512)])
def test_one_pass_for_any_head_count_and_either_kind_of_table(width, make, checks):
    def check_one_pass(heads, tables):
        result, made = check(*make(tokens=8, heads=heads, width=width, tables=tables))
        assert_one_pass(made)
        assert result.is_contiguous()

    for heads, tables in [(1, ()), (3, ()), (3, (2,))]:  # each has another count of axes
        check_one_pass(heads, tables)
    checks.clear()
    for heads, tables in [(24, ()), (38, (2,))]:
        check_one_pass(heads, tables)
    assert checks == []


@pytest.mark.usefixtures("cuda_order")
def test_a_head_of_two_pairs_is_fused_too(make):
    assert_all_fused(check(*make(tokens=8, heads=3, width=4))[1])


@pytest.mark.parametrize("width", [2, 66, 1026])
def test_two_passes_where_eager_sums_otherwise(width, make):
    _, made = check(*make(width=width), eps=1e-5)
    if compat.RELEASE >= (2, 9) or width > 128:  # before that it is a mean, of any narrow row
        assert_partly_fused(made, because="multiple of 4")


@pytest.mark.usefixtures("cuda_order")
def test_one_pass_where_a_thread_reads_twice(make):
    assert_one_pass(check(*make(width=1024))[1])


@needs_fused_rms_norm
def test_a_misaligned_weight_takes_two_passes(make, randn):
    x, _, cos, sin = make()
    assert_partly_fused(check(x, randn(129)[1:], cos, sin)[1], because="start on a multiple of 4")


def test_tables_in_the_dtype_of_x(make):
    x, weight, cos, sin = make()
    check(x, weight, cos.to(x.dtype), sin.to(x.dtype))


def test_heads_before_tokens(make):
    x, weight, cos, sin = make()
    with pf.mode("auto", strict=True):
        result = pf.rms_norm_rope(x.transpose(1, 2), weight, cos[None, None], sin[None, None])
    normed = F.rms_norm(x.transpose(1, 2), (128,), weight, 1e-6)
    assert_identical(result, apply_rotary_emb(normed, (cos, sin), sequence_dim=2))


def test_out_is_a_slice_and_its_neighbours_stay(make, randn):
    joint = randn(2, 9, 3, 128)
    before = joint.clone()
    out = joint[:, 3:8]
    assert check(*make(), out=out)[0] is out
    for rows in (slice(0, 3), slice(8, 9)):
        assert_same_bits(joint[:, rows], before[:, rows])


def test_no_weight_and_no_eps_run_eager(make):
    x, weight, cos, sin = make()
    with calls() as made:
        assert_identical(pf.rms_norm_rope(x, None, cos, sin), expected(x, None, cos, sin))
        assert_identical(
            pf.rms_norm_rope(x, weight, cos, sin, eps=None), expected(x, weight, cos, sin, None)
        )
    assert [kernel for kernel, _ in made] == [None, None]


def test_under_autocast(make, device):
    args = make()
    with torch.autocast(device.type, torch.bfloat16):
        assert_identical(check(*args)[0], expected(*args))


def test_under_torch_compile_it_is_its_expression(make):
    args = make()
    compiled = torch.compile(pf.rms_norm_rope, backend="eager", fullgraph=True)
    assert_identical(compiled(*args), expected(*args))


@pytest.mark.parametrize("mode", ["auto", "off"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, w, c, s: (x, w, c[:, :64], s[:, :64]), ValueError, "cos, taken as"),
        (lambda x, w, c, s: (x, w, c, s[:4]), ValueError, "sin, taken as"),
        (lambda x, w, c, s: (x, w, c[:, None], s[:, None]), ValueError, "does not fit x"),
        (lambda x, w, c, s: (x[..., 1:], w[1:], c[:, 1:], s[:, 1:]), ValueError, "even width"),
        (lambda x, w, c, s: (x, w[:64], c, s), RuntimeError, "weight"),
        (lambda x, w, c, s: (x, w, None, s), TypeError, "cos must be a tensor"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(spoil, error, message, mode, make, randn):
    out = randn(1, 5, 3, 128)
    before = out.clone()
    with pf.mode(mode), pytest.raises(error, match=message):
        pf.rms_norm_rope(*spoil(*make(batch=1)), out=out)
    assert_same_bits(out, before)


def test_in_place_is_refused(make):
    x, *others = make()
    with pytest.raises(ValueError, match="overlaps an input"):
        pf.rms_norm_rope(x, *others, out=x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "width"), [(24, 128), (38, 64), (24, 96), (8, 256)])
def test_real_sizes(heads, width, make):
    check(*make(tokens=4608, heads=heads, width=width))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(device, make):
    if torch.get_device_module(device).mem_get_info(device)[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB")
    x, *others = make(batch=3)
    memory = torch.empty(2**32 + 2**12, dtype=x.dtype, device=device)
    spread = memory.as_strided(x.shape, (2**31, 384, 128, 1)).copy_(x)
    check(spread, *others)
