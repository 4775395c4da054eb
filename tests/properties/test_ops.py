"""Every case equals its expression, over shapes, strides, offsets, dtypes and broadcasting."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from portable_fusions import ops
from portable_fusions.cli.workloads import cases
from portable_fusions.spec import DTYPES, dtype_name
from tests.support.checks import assert_identical, assert_same_bits, run
from tests.support.tensors import broadcasting_to, usually, views


def params_of(position, case):
    """The quick run has one dtype of each case, and they take turns."""
    dtypes = DTYPES[: 2 if case.weights else 3]
    for dtype in dtypes:
        is_quick = dtype == dtypes[position % len(dtypes)] and case.name not in ELSEWHERE
        marks = () if is_quick else pytest.mark.thorough
        yield pytest.param(case, dtype, marks=marks, id=f"{case.name}-{dtype_name(dtype)}")


ELSEWHERE = "linear_swiglu", "linear_qkv"  # which are slow, and have quick tests of their own
CASES = [param for each in enumerate(cases.CASES) for param in params_of(*each)]


@st.composite
def shapes(draw, case, like, is_large):
    """Operands' shapes that stand to each other as those of the case's example do."""
    sizes = st.sampled_from([1, 2, 3, 2, 5, 17, 0] if is_large else [1, 2, 3, 2])
    widths = [64, 16, 6, 128, 1, 37, 1000, 3072] if is_large else [64, 16, 6]
    width = draw(st.sampled_from(widths))
    outer = draw(st.lists(sizes, max_size=3))
    if case.name == "linear_qkv":
        return [
            (*outer[:2], width),
            *((draw(st.sampled_from([64, 24, 130])), width) for _ in "qkv"),
        ]
    if case.weights:
        rows = draw(st.sampled_from([64, 24, 130])) * (1 + (len(like) == 2))
        return [(*outer[:2], width), *[(rows, width)] * (len(like) - 1)]
    ends = [max(width * each.shape[-1] // like[0].shape[-1], 1) for each in like]
    if case.name == "append_keys_values":
        batch, heads, length = (draw(sizes) for _ in range(3))
        return [(batch, heads, n, width) for n in (length, length, *[draw(usually(1, 2))] * 2)]
    if case.name.endswith("half_rope"):
        batch, tokens, *heads = (draw(sizes) for _ in range(4))
        table = (draw(usually(batch, 1)), tokens, ends[-1])
        return [*((batch, count, tokens, width) for count in heads), table, table]
    if case.name in ("residual_llama_rms_norm", "residual_gemma_rms_norm"):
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


@pytest.mark.parametrize(("case", "dtype"), CASES)
def test_any_call_equals_eager(case, dtype, device, randn, explore):
    like, into = case.example(randn, 2, 128), ops.Op(case.fused)  # which adds `out` to any chain

    @given(data=st.data())
    def test(data):
        dtypes = [each.dtype for each in like]
        if data.draw(st.integers(0, 19)) == 19 and not dtypes[-1].is_complex:
            dtypes[-1] = data.draw(st.sampled_from(DTYPES))
        layouts = zip(data.draw(shapes(case, like, device.type != "cpu")), dtypes, strict=True)
        tensors = tuple(data.draw(views(*layout, device)) for layout in layouts)
        copies = [each.clone() for each in tensors]

        expected = outcome(lambda: case.eager(*tensors))
        actual = outcome(lambda: run(case, *tensors))
        if isinstance(expected, type):
            assert actual is expected
            return
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
        if len(expected) == 1 and not case.weights and data.draw(st.booleans()):
            [result] = expected
            out = data.draw(views(result.shape, result.dtype, device, may_overlap=False))
            memory = out._base.clone()
            memory.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(result)
            assert into.run(tensors, case.numbers, out) is out
            assert_same_bits(out._base, memory)
        for tensor, copy in zip(tensors, copies, strict=True):
            assert_same_bits(
                *(torch.view_as_real(t) if t.is_complex() else t for t in (tensor, copy))
            )

    assert explore(test, usual=5 if device.type == "cpu" else 8, share=0.85 / len(CASES)) > 0
