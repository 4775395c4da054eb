"""Projections of one input in one launch, for the few rows of a decoding step.

r() rounds to the result's dtype.
"""

import dataclasses
import itertools
import math
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from portable_fusions.kernels import sycl
from portable_fusions.kernels.common import entry_point, rounded, seek
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.layout import WIDEST_ACCESS, dense
from portable_fusions.spec import Call, Launch, Unsupported, as_int32

_FEWEST_SUMS = 64  # in a call, for a probe of its shape to tell one order from another
_BLAS_STEP = 64  # cuBLAS ends a slice of K on a multiple of this


@triton.jit
def activated(x: tl.tensor, ACT: tl.constexpr, SYCL: tl.constexpr) -> tl.tensor:
    """SiLU, or the GELU with tanh."""
    if ACT == "silu":
        result = tl.div_rn(x, 1.0 + (sycl.exp(-x) if SYCL else libdevice.exp(-x)))
    else:
        inner = 0.7978845608028654 * tl.fma(0.044715, x * x * x, x)
        result = 0.5 * x * (1.0 + (sycl.tanh(inner) if SYCL else libdevice.tanh(inner)))
    return result


@triton.jit
def sm90(CODE: tl.constexpr, pointers: tl.tensor) -> None:
    """One PTX instruction, which may read $1. Triton 3.4's own calls for overlapping are broken."""
    tl.inline_asm_elementwise(CODE + " // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


# fmt: off
@triton.jit
def multiplied(
    weights: tl.tensor, x: tl.tensor, rows: tl.tensor, span: tl.tensor,
    WIDTH: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr, VECTOR: tl.constexpr,
    GUARD: tl.constexpr,
) -> tl.tensor:
    """r(x @ weights.T) in 16 rows, for a column of pointers to rows of weights. K is WIDTH.

    The matrix units walk each ``span`` vectors of K in order, and those sums are added in order.
    """
    VECTORS: tl.constexpr = WIDTH // VECTOR
    row = tl.arange(0, 16)
    xs = seek(x, (VECTORS,), (row,), VECTOR)

    if OVERLAP:  # L2 is coherent, so the kernel before may still be writing what is prefetched
        lines = tl.minimum(tl.arange(0, 4) * 64, WIDTH - 1)[None, :]
        sm90("prefetch.global.L2 [$1];", weights + lines)
        sm90("griddepcontrol.wait;", x)
    total = tl.zeros((weights.shape[0], 16), tl.float32)
    for first in range(0, VECTORS, span):
        end = tl.minimum(first + span, VECTORS) * VECTOR
        part = tl.zeros((weights.shape[0], 16), tl.float32)
        for start in range(first * VECTOR, end, STEP):
            at = tl.multiple_of(start, VECTOR) + tl.arange(0, STEP)[None, :]
            tile = tl.load(weights + at, at < end, other=0.0, eviction_policy="evict_first")
            inputs = tl.load(xs + at, (at < end) & (row < rows)[:, None], other=0.0)
            part = tl.dot(tile, tl.trans(inputs), part)
        total += part

    if OVERLAP:  # measured slower at the start
        sm90("griddepcontrol.launch_dependents;", x)
    return tl.trans(rounded(total, x.dtype.element_ty, GUARD))


@triton.jit
def store_columns(
    out: tl.tensor, result: tl.tensor, first: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, out_row: tl.tensor,
) -> None:
    row, place = tl.arange(0, 16)[:, None], first + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row.to(tl.int64) * out_row + place, result, (row < rows) & (place < columns))


@entry_point
def linear_glu(
    out: tl.tensor, x: tl.tensor, gate: tl.tensor, up: tl.tensor,
    rows: tl.int32, columns: tl.int32, out_row: tl.int32, span: tl.int32, up_start: tl.int32,
    WIDTH: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
    ACT: tl.constexpr, SYCL: tl.constexpr,
) -> None:
    """r(r(activated(r(x @ gate.T))) * r(x @ up[up_start:].T))"""
    VECTORS: tl.constexpr = WIDTH // VECTOR
    # One tile holds both weights, row by row in turn. Rows beyond the last repeat it.
    first, line = tl.program_id(0) * BLOCK, tl.arange(0, 2 * BLOCK)
    column = tl.minimum(first + line // 2, columns - 1)
    weights = tl.where(
        (line % 2 == 0)[:, None],
        seek(gate, (VECTORS,), (column,), VECTOR),
        seek(up, (VECTORS,), (up_start + column,), VECTOR),
    )
    weights = tl.multiple_of(weights, (2 * VECTOR, 2 * VECTOR))  # Triton 3.8 forgets it in a where
    total = multiplied(weights, x, rows, span, WIDTH, STEP, OVERLAP, VECTOR, GUARD)
    gates, ups = tl.split(tl.reshape(total, (16, BLOCK, 2)))
    DTYPE: tl.constexpr = out.dtype.element_ty
    result = rounded(rounded(activated(gates, ACT, SYCL), DTYPE, GUARD) * ups, DTYPE, GUARD)
    store_columns(out, result, first, rows, columns, out_row)


@triton.jit
def pick(which: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, first, tl.where(which == 1, second, third))


@entry_point
def linear_qkv(
    q_out: tl.tensor, k_out: tl.tensor, v_out: tl.tensor,
    x: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, rows: tl.int32,
    q_columns: tl.int32, q_row: tl.int32, q_span: tl.int32,
    k_columns: tl.int32, k_row: tl.int32, k_span: tl.int32,
    v_columns: tl.int32, v_row: tl.int32, v_span: tl.int32,
    WIDTH: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """r(x @ q.T), r(x @ k.T) and r(x @ v.T). A program has 2 * BLOCK columns of one of them."""
    program, k_start = tl.program_id(0), tl.cdiv(q_columns, 2 * BLOCK)
    v_start = k_start + tl.cdiv(k_columns, 2 * BLOCK)
    which = (program >= k_start).to(tl.int32) + (program >= v_start).to(tl.int32)
    first = (program - pick(which, 0, k_start, v_start)) * 2 * BLOCK
    columns = pick(which, q_columns, k_columns, v_columns)
    span = pick(which, q_span, k_span, v_span)
    column = tl.minimum(first + tl.arange(0, 2 * BLOCK), columns - 1)
    weights = seek(pick(which, q, k, v), (WIDTH // VECTOR,), (column,), VECTOR)
    result = multiplied(weights, x, rows, span, WIDTH, STEP, OVERLAP, VECTOR, GUARD)
    out, out_row = pick(which, q_out, k_out, v_out), pick(which, q_row, k_row, v_row)
    store_columns(out, result, first, rows, columns, out_row)
# fmt: on


def _launch(source: Any, call: Call, tuning: Tuning) -> Launch:
    """Its numbers are the rows, and then each result's columns, row stride and span."""
    numbers, depth = [math.prod(call.outs[0].shape[:-1])], call.inputs[0].shape[-1]
    # The BLAS chooses its kernel by these too, and probes have no other layout.
    if any(view != dense(view.shape, view.dtype) for view in call.inputs):
        raise Unsupported(f"an operand is strided, or not aligned to {WIDEST_ACCESS} bytes")
    live = tuple(out.shape for out in (call.stands_for or call).outs)
    if min(map(math.prod, live)) < _FEWEST_SUMS:
        raise Unsupported(f"fewer than {_FEWEST_SUMS} results cannot show how the BLAS sums")
    lines = 2 if source is linear_glu else 1  # of weights, to a column
    weight_rows = lines * sum(shape[-1] for shape in live)
    tiling = next(each for each in tuning.tilings if weight_rows <= 2 * each.up_to)
    vector = math.gcd(depth, WIDEST_ACCESS // 2)
    for out, slices in itertools.zip_longest(call.outs, call.slices):
        span = -(-depth // (_BLAS_STEP * (slices or 1)))
        numbers += out.shape[-1], out.shape[-1], span * _BLAS_STEP // vector
    options = {**tuning.options(tiling.warps), "num_stages": tiling.stages}
    return Launch(
        source,
        programs=sum(-(-lines * out.shape[-1] // (2 * tiling.columns)) for out in call.outs),
        pointers=call.pointers(),
        numbers=as_int32(*numbers),
        options=options | ({"launch_pdl": True} if tiling.overlap else {}),
        constants={
            **{"WIDTH": depth, "STEP": tiling.step, "OVERLAP": tiling.overlap},
            **{"VECTOR": vector, "BLOCK": tiling.columns, "GUARD": tuning.guard},
        },
    )


def plan_gated(activation: str, library: str, call: Call, tuning: Tuning) -> Launch:
    """For two weights, or for one that holds the gate's rows and then the others."""
    launch, is_packed = _launch(linear_glu, call, tuning), len(call.inputs) == 2
    return dataclasses.replace(
        launch,
        pointers=launch.pointers + launch.pointers[-1:] * is_packed,
        numbers=(*launch.numbers, is_packed * call.outs[0].shape[-1]),
        constants={**launch.constants, "ACT": activation, "SYCL": library == "sycl"},
    )


def plan_three(call: Call, tuning: Tuning) -> Launch:
    return _launch(linear_qkv, call, tuning)
