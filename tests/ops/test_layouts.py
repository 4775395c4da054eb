"""Strided, offset and broadcast operands, and ``out``."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import portable_fusions as pf
from portable_fusions.cli.workloads.cases import CASES
from tests.support.checks import (
    EAGER,
    OPS,
    arguments,
    assert_fused,
    assert_identical,
    assert_same_bits,
    calls,
    run,
    thorough,
)
from tests.support.passes import assert_all_fused, assert_one_pass, assert_partly_fused, made_by

# Those whose operands all broadcast to the first, and that no test of a public op covers here.
BROADCASTING = [
    case
    for case in CASES
    if not case.weights
    and case.name not in [op.__name__ for op in OPS]
    and case.name not in ("half_rope", "partial_half_rope", "append_keys_values")
]
every_op = pytest.mark.parametrize("op", OPS)
LAYOUTS = {
    "column slice": lambda make, b, s, w: make(b, s, 3 * w)[..., w : 2 * w],
    "odd row pitch": lambda make, b, s, w: make(b, s, w + 1)[..., :w],
    "every second batch": lambda make, b, s, w: make(2 * b, s, w)[::2],
    "token slice": lambda make, b, s, w: make(b, s + 3, w)[:, 3:],
    "offset of one element": lambda make, b, s, w: make(b * s * w + 1)[1:].view(b, s, w),
    "expanded": lambda make, b, s, w: make(1, 1, w).expand(b, s, w),
    "outer axes swapped": lambda make, b, s, w: make(s, b, w).transpose(0, 1),
}


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.usefixtures("unprobed")
def test_dense_rows_are_fused_whatever_the_outer_strides(op, layout, batch, randn):
    def make(*shape):
        return LAYOUTS[layout](randn, *shape)

    assert_fused(op, *arguments(op, make, batch, 5, 512))


@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_misaligned_x_is_left_to_eagers_own_reduction(randn):
    x = randn(4 * 512 + 1)[1:].view(4, 512)
    made = made_by(pf.layer_norm_modulate, x, randn(512), randn(512))
    assert_partly_fused(made, because="does not start on a multiple of 4")


@every_op
@pytest.mark.usefixtures("unprobed")
def test_rows_that_are_not_dense_are_fused(op, randn):
    assert_all_fused(made_by(op, *arguments(op, lambda *shape: randn(*shape[::-1]).t(), 6, 64)))


@pytest.mark.usefixtures("unprobed")
def test_three_independent_outer_axes_are_fused(randn):
    assert_one_pass(made_by(pf.packed_swiglu, randn(4, 4, 4, 32)[::2, :3, :3]))


@pytest.mark.usefixtures("unprobed")
def test_broadcasting_along_the_row_is_fused(randn):
    assert_one_pass(made_by(pf.gated_residual, randn(4, 64), randn(4, 1), randn(4, 64)))


@pytest.mark.parametrize("rows", [5, *thorough(4096)])
@pytest.mark.usefixtures("unprobed")
def test_a_flat_call_of_odd_width_is_fused(rows, randn):
    assert_one_pass(made_by(pf.swiglu, randn(rows, 1023), randn(rows, 1023)))


@pytest.mark.usefixtures("unprobed")
def test_x_may_be_the_operand_that_broadcasts(randn):
    assert_fused(pf.layer_norm_modulate, randn(1, 5, 512), randn(3, 1, 512), randn(512))


@pytest.mark.usefixtures("unprobed")
def test_packed_swiglu_between_column_slices(randn):
    x, buffer = randn(2, 7, 448)[..., 192:], randn(2, 7, 256)
    expected = buffer.clone()
    expected[..., 64:192] = EAGER[pf.packed_swiglu](x)
    out, version = buffer[..., 64:192], buffer._version
    with pf.mode("auto", strict=True):
        assert pf.packed_swiglu(x, out=out) is out
    assert_same_bits(buffer, expected)
    assert buffer._version > version  # autograd can tell that it was written


@pytest.mark.parametrize("mode", ["auto", "off"])
@pytest.mark.usefixtures("unprobed")
def test_out_may_interleave_with_an_input(mode, randn):
    buffer = randn(5, 192)
    gate, up, out = buffer.chunk(3, -1)
    expected = EAGER[pf.swiglu](gate, up)
    with pf.mode(mode, strict=mode == "auto"):
        pf.swiglu(gate, up, out=out)
    assert_same_bits(out, expected)


@st.composite
def views(draw, make, shape):
    """Any view that broadcasts to the shape: permuted, padded, stepped and offset."""
    shape = [size if draw(st.integers(0, 4)) else 1 for size in shape[:-1]] + [shape[-1]]
    outer = draw(st.just(range(len(shape) - 1)) | st.permutations(range(len(shape) - 1)))
    strides, extent = [0] * len(shape), 1
    for axis in [len(shape) - 1, *reversed(outer)]:
        strides[axis] = extent
        extent = extent * shape[axis] * draw(st.sampled_from([1, 1, 2]))
        extent += draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    return make(extent + offset).as_strided(shape, strides, offset)


@pytest.mark.thorough
@every_op
def test_any_layout_equals_eager(op, randn):
    @given(st.data(), st.lists(st.integers(1, 3), max_size=3))
    @settings(max_examples=40)
    def check(data, outer):
        args = arguments(op, lambda *shape: data.draw(views(randn, shape)), *outer, 16)
        assert_identical(op(*args), EAGER[op](*args))

    with calls() as made:
        check()
    assert sum(kernel is not None for kernel, _ in made) > len(made) / 2


@pytest.mark.thorough
@pytest.mark.parametrize("case", BROADCASTING, ids=lambda case: case.name)
def test_any_layout_equals_eager_for_the_named_chains(case, randn):
    tensors = case.example(randn, 2, 128)

    def operand(data, like, outer):
        shape = like.shape if like.ndim == 1 else (*outer, like.shape[-1])
        if like.is_complex():
            return data.draw(views(lambda n: torch.view_as_complex(randn(n, 2).float()), shape))
        return data.draw(views(lambda n: randn(n).to(like.dtype), shape))

    @given(st.data(), st.lists(st.integers(1, 3), max_size=3))
    @settings(max_examples=25)
    def check(data, outer):
        x = operand(data, tensors[0], outer)
        args = (x, *(operand(data, like, x.shape[:-1]) for like in tensors[1:]))
        for pair in zip(run(case, *args), case.expected(args), strict=True):
            assert_identical(*pair)

    with calls() as made:
        check()
    assert sum(kernel is not None for kernel, _ in made) >= 5


@pytest.mark.gpu
@every_op
def test_offsets_beyond_32_bits(op, device, randn):
    if torch.get_device_module(device).mem_get_info(device)[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB")
    rows = 2**23 + 16

    def make(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_()

    with pf.mode("auto", strict=True):
        op(*arguments(op, randn, 8, 256))  # verifying on the large call would only cost memory
        args = arguments(op, make, rows, 256)
        result = op(*args)
    for part in (slice(0, 64), slice(rows // 2, rows // 2 + 64), slice(rows - 64, rows)):
        assert_same_bits(result[part], EAGER[op](*(a[part] if len(a) > 1 else a for a in args)))
    del args, result
    torch.get_device_module(device).empty_cache()


@pytest.mark.gpu
@every_op
def test_a_batch_beyond_the_grids_second_axis(op, randn):
    assert_fused(op, *arguments(op, randn, 70_000, 2, 16))


@pytest.mark.gpu
@every_op
@pytest.mark.usefixtures("cuda_order")
def test_only_the_output_is_allocated(op, device, randn):
    args = arguments(op, lambda b, s, w: randn(b, s, 2 * w)[..., w:], 1, 4608, 3072)
    op(*args)
    before = torch.cuda.memory_stats(device)
    with pf.mode("auto", strict=True):
        result = op(*args)
    after = torch.cuda.memory_stats(device)
    assert after["allocation.all.allocated"] - before["allocation.all.allocated"] == 1
    key = "requested_bytes.all.allocated"
    assert after[key] - before[key] == result.nbytes
