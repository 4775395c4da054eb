"""Every op equals its expression, over shapes, strides, offsets, dtypes and broadcasting."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from portable_fusions import dispatch
from portable_fusions.ops import OPS
from portable_fusions.ops.append import APPEND
from portable_fusions.ops.linear import LINEAR_QKV
from portable_fusions.ops.rms_norm import RESIDUAL_GEMMA_RMS_NORM, RESIDUAL_LLAMA_RMS_NORM
from portable_fusions.spec import DTYPES, dtype_name
from tests.support.checks import assert_identical, assert_same_bits
from tests.support.tensors import broadcasting_to, usually, views

CASES = [(op, dtype) for op in OPS for dtype in DTYPES[: 2 if op.uses_blas else 3]]


@st.composite
def shapes(draw, op, like, is_large):
    """Operands' shapes that stand to each other as those of the op's example do."""
    sizes = st.sampled_from([1, 2, 3, 2, 5, 17, 0] if is_large else [1, 2, 3, 2])
    widths = [64, 16, 6, 128, 1, 37, 1000, 3072] if is_large else [64, 16, 6]
    width = draw(st.sampled_from(widths))
    outer = draw(st.lists(sizes, max_size=3))
    if op is LINEAR_QKV:
        return [
            (*outer[:2], width),
            *((draw(st.sampled_from([64, 24, 130])), width) for _ in "qkv"),
        ]
    if op.uses_blas:
        rows = draw(st.sampled_from([64, 24, 130])) * (1 + (len(like) == 2))
        return [(*outer[:2], width), *[(rows, width)] * (len(like) - 1)]
    ends = [max(width * each.shape[-1] // like[0].shape[-1], 1) for each in like]
    if op is APPEND:
        batch, heads, length = (draw(sizes) for _ in range(3))
        return [(batch, heads, n, width) for n in (length, length, *[draw(usually(1, 2))] * 2)]
    if op.own_shapes:
        batch, tokens, *heads = (draw(sizes) for _ in range(4))
        table = (draw(usually(batch, 1)), tokens, ends[-1])
        return [*((batch, count, tokens, width) for count in heads), table, table]
    if op in (RESIDUAL_LLAMA_RMS_NORM, RESIDUAL_GEMMA_RMS_NORM):
        return [(*outer, width), (*draw(usually(outer, outer[1:])), width), (width,)]
    return [
        (*outer, width),
        *(
            (*(draw(broadcasting_to(outer)) if each.ndim > 1 else ()), end)
            for each, end in zip(like[1:], ends[1:], strict=True)
        ),
    ]


def outcome(function):
    try:
        result = function()
    except (RuntimeError, IndexError) as error:
        return type(error)
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize(
    ("op", "dtype"), CASES, ids=[f"{op.name}-{dtype_name(dtype)}" for op, dtype in CASES]
)
def test_any_call_equals_eager(op, dtype, device, randn, explore):
    like, scalars = op.example(randn, 2, 128)

    @given(data=st.data())
    def test(data):
        dtypes = [each.dtype for each in like]
        if data.draw(st.integers(0, 19)) == 19 and not dtypes[-1].is_complex:
            dtypes[-1] = data.draw(st.sampled_from(DTYPES))
        layouts = zip(data.draw(shapes(op, like, device.type != "cpu")), dtypes, strict=True)
        tensors = tuple(data.draw(views(*layout, device)) for layout in layouts)
        copies = [each.clone() for each in tensors]

        expected = outcome(lambda: op.eager(*tensors, *scalars))
        actual = outcome(lambda: dispatch.run(op, tensors, scalars))
        if isinstance(expected, type):
            assert actual is expected
            return
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
        if op.results == 1 and not op.uses_blas and data.draw(st.booleans()):
            [result] = expected
            out = data.draw(views(result.shape, result.dtype, device, may_overlap=False))
            memory = out._base.clone()
            memory.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(result)
            dispatch.run(op, tensors, scalars, out)
            assert_same_bits(out._base, memory)
        for tensor, copy in zip(tensors, copies, strict=True):
            assert_same_bits(
                *(torch.view_as_real(t) if t.is_complex() else t for t in (tensor, copy))
            )

    assert explore(test, usual=5 if device.type == "cpu" else 8, share=0.85 / len(CASES)) > 0
