"""Projections of one input in one launch, for the few rows of a decoding step."""

import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl

from portable_fusions.kernels import pointwise
from portable_fusions.kernels.common import Tuning, as_int32, entry_point, rounded, seek
from portable_fusions.kernels.pointwise import activated_times
from portable_fusions.layout import WIDEST_ACCESS, as_rows, dense
from portable_fusions.spec import (
    HALF_DTYPES,
    MOST_DECODED_ROWS,
    Arguments,
    Call,
    Kernel,
    Launch,
    Scalars,
    Tensors,
    Unsupported,
)

_FEWEST_SUMS = 64  # in a call, for a probe of its shape to tell one order from another
_BLAS_STEP = 64  # cuBLAS ends a slice of K on a multiple of this


@dataclass(frozen=True)
class Tiling:
    """For a gated MLP's N ``up_to`` this: a program's ``columns``, and its ``step`` along K.

    With ``overlap``, which needs sm90, it starts on its weights while the kernel before is ending.
    """

    up_to: float
    columns: int
    step: int
    warps: int
    stages: int
    overlap: bool = False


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
    xs = seek(x, 0, VECTORS, (row, row, 0), VECTOR)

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
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr, ACT: tl.constexpr,
) -> None:
    """r(r(activated(r(x @ gate.T))) * r(x @ up[up_start:].T))"""
    VECTORS: tl.constexpr = WIDTH // VECTOR
    # One tile holds both weights, row by row in turn. Rows beyond the last repeat it.
    first, line = tl.program_id(0) * BLOCK, tl.arange(0, 2 * BLOCK)
    column = tl.minimum(first + line // 2, columns - 1)
    weights = tl.where(
        (line % 2 == 0)[:, None],
        seek(gate, 0, VECTORS, (line, column, 0), VECTOR),
        seek(up, 0, VECTORS, (line, up_start + column, 0), VECTOR),
    )
    weights = tl.multiple_of(weights, (2 * VECTOR, 2 * VECTOR))  # Triton 3.8 forgets it in a where
    total = multiplied(weights, x, rows, span, WIDTH, STEP, OVERLAP, VECTOR, GUARD)
    gates, ups = tl.split(tl.reshape(total, (16, BLOCK, 2)))
    result = activated_times(gates, ups, out.dtype.element_ty, GUARD, ACT)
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
    weights = seek(pick(which, q, k, v), 0, WIDTH // VECTOR, (column, column, 0), VECTOR)
    result = multiplied(weights, x, rows, span, WIDTH, STEP, OVERLAP, VECTOR, GUARD)
    out, out_row = pick(which, q_out, k_out, v_out), pick(which, q_row, k_row, v_row)
    store_columns(out, result, first, rows, columns, out_row)
# fmt: on


def _check_rows(call: Call) -> int:
    rows = math.prod(call.out.shape[:-1])
    if rows > MOST_DECODED_ROWS:
        raise Unsupported(f"x has more than {MOST_DECODED_ROWS} rows")
    return rows


def _launch(source: Any, call: Call, tuning: Tuning, tilings: tuple[Tiling, ...]) -> Launch:
    """Its numbers are the rows, and then each result's columns, row stride and span."""
    numbers, depth = [_check_rows(call)], call.inputs[0].shape[-1]
    # The BLAS chooses its kernel by these too, and probes have no other layout.
    if any(view != dense(view.shape, view.dtype) for view in call.inputs):
        raise Unsupported(f"an operand is strided, or not aligned to {WIDEST_ACCESS} bytes")
    live = tuple(out.shape for out in (call.stands_for or call).outs)
    if min(map(math.prod, live)) < _FEWEST_SUMS:
        raise Unsupported(f"fewer than {_FEWEST_SUMS} results cannot show how the BLAS sums")
    lines = 2 if source is linear_glu else 1  # of weights, to a column
    weight_rows = lines * sum(shape[-1] for shape in live)
    tiling = next(each for each in tilings if weight_rows <= 2 * each.up_to)
    vector = math.gcd(depth, WIDEST_ACCESS // 2)
    for out, slices in itertools.zip_longest(call.outs, call.slices):
        span, folded = -(-depth // (_BLAS_STEP * (slices or 1))), as_rows(out, (), depth=1)
        numbers += out.shape[-1], folded.strides[0] * folded.vector, span * _BLAS_STEP // vector
    options = {**tuning.options(tiling.warps), "num_stages": tiling.stages}
    return Launch(
        source,
        programs=sum(-(-lines * out.shape[-1] // (2 * tiling.columns)) for out in call.outs),
        numbers=as_int32(*numbers),
        constants={
            **{"WIDTH": depth, "STEP": tiling.step, "OVERLAP": tiling.overlap},
            **{**tuning.constants(vector), "BLOCK": tiling.columns},
        },
        options=options | ({"launch_pdl": True} if tiling.overlap else {}),
        facts=live,
    )


def one_launch(op: str, tuning: Tuning, tilings: tuple[Tiling, ...], act: str) -> Kernel:
    """For two weights, or for one that holds the gate's rows and then the others."""

    def plan(call: Call) -> Launch:
        launch, is_packed = _launch(linear_glu, call, tuning, tilings), len(call.inputs) == 2
        return dataclasses.replace(
            launch,
            numbers=(*launch.numbers, is_packed * call.out.shape[-1]),
            constants={**launch.constants, "ACT": act},
            prepare=_with_weight_twice if is_packed else None,
        )

    return Kernel(f"{op}.one_launch", plan, dtypes=HALF_DTYPES, multiplies=True)


def three_products(op: str, tuning: Tuning, tilings: tuple[Tiling, ...]) -> Kernel:
    plan = functools.partial(_launch, linear_qkv, tuning=tuning, tilings=tilings)
    return Kernel(f"{op}.one_launch", plan, dtypes=HALF_DTYPES, multiplies=True)


def _with_weight_twice(tensors: Tensors, scalars: Scalars) -> Arguments:
    return (*tensors, tensors[1]), scalars


def after_blas(op: str, source: Any, tuning: Tuning, act: str) -> Kernel:
    """Eager's own projections, whatever their order, and then one kernel for the rest."""
    plan_rest = pointwise.planner(source, tuning, ACT=act)

    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        x, *weights = tensors
        return tuple([F.linear(x, weight).contiguous() for weight in weights]), scalars

    def plan(call: Call) -> Launch:
        _check_rows(call)
        outer, dtype = call.out.shape[:-1], call.out.dtype
        projected = tuple(dense((*outer, weight.shape[0]), dtype) for weight in call.inputs[1:])
        return dataclasses.replace(plan_rest(Call(call.out, projected)), prepare=prepare)

    return Kernel(f"{op}.after_blas", plan, dtypes=HALF_DTYPES)
