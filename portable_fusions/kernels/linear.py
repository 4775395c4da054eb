"""A gated MLP's two projections and its activation, for the few rows of a decoding step."""

import dataclasses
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
    """For N ``up_to`` this: a program's ``columns`` of the result, and its ``step`` along K.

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
@entry_point
def linear_glu(
    out: tl.tensor, x: tl.tensor, gate: tl.tensor, up: tl.tensor,
    rows: tl.int32, columns: tl.int32, out_row: tl.int32, up_start: tl.int32, span: tl.int32,
    WIDTH: tl.constexpr, ACT: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """r(r(activated(r(x @ gate.T))) * r(x @ up[up_start:].T)), where K is WIDTH.

    The matrix units walk each ``span`` vectors of K in order, and those sums are added in order.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    VECTORS: tl.constexpr = WIDTH // VECTOR
    # One tile holds both weights, row by row in turn. Rows beyond the last repeat it.
    line = tl.arange(0, 2 * BLOCK)
    column = tl.minimum(tl.program_id(0) * BLOCK + line // 2, columns - 1)
    weights = tl.where(
        (line % 2 == 0)[:, None],
        seek(gate, 0, VECTORS, (line, column, 0), VECTOR),
        seek(up, 0, VECTORS, (line, up_start + column, 0), VECTOR),
    )
    weights = tl.multiple_of(weights, (2 * VECTOR, 2 * VECTOR))  # Triton 3.8 forgets it in a where
    row = tl.arange(0, 16)
    xs = seek(x, 0, VECTORS, (row, row, 0), VECTOR)

    if OVERLAP:  # L2 is coherent, so the kernel before may still be writing what is prefetched
        lines = tl.minimum(tl.arange(0, 4) * 64, WIDTH - 1)[None, :]
        sm90("prefetch.global.L2 [$1];", weights + lines)
        sm90("griddepcontrol.wait;", out)
    total = tl.zeros((2 * BLOCK, 16), tl.float32)
    for first in range(0, VECTORS, span):
        end = tl.minimum(first + span, VECTORS) * VECTOR
        part = tl.zeros((2 * BLOCK, 16), tl.float32)
        for start in range(first * VECTOR, end, STEP):
            at = tl.multiple_of(start, VECTOR) + tl.arange(0, STEP)[None, :]
            tile = tl.load(weights + at, at < end, other=0.0, eviction_policy="evict_first")
            inputs = tl.load(xs + at, (at < end) & (row < rows)[:, None], other=0.0)
            part = tl.dot(tile, tl.trans(inputs), part)
        total += part

    if OVERLAP:  # measured slower at the start
        sm90("griddepcontrol.launch_dependents;", out)
    gates, ups = tl.split(tl.reshape(tl.trans(rounded(total, DTYPE, GUARD)), (16, BLOCK, 2)))
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    result = activated_times(gates, ups, DTYPE, GUARD, ACT)
    inside = (row < rows)[:, None] & (place < columns)
    tl.store(out + row.to(tl.int64)[:, None] * out_row + place, result, inside)
# fmt: on


def _check_rows(call: Call) -> int:
    rows = math.prod(call.out.shape[:-1])
    if rows > MOST_DECODED_ROWS:
        raise Unsupported(f"x has more than {MOST_DECODED_ROWS} rows")
    return rows


def one_launch(op: str, tuning: Tuning, tilings: tuple[Tiling, ...], act: str) -> Kernel:
    """For two weights, or for one that holds the gate's rows and then the others."""

    def plan(call: Call) -> Launch:
        rows, columns, depth = _check_rows(call), call.out.shape[-1], call.inputs[0].shape[-1]
        # The BLAS chooses its kernel by these too, and probes have no other layout.
        if any(view != dense(view.shape, view.dtype) for view in call.inputs):
            raise Unsupported(f"an operand is strided, or not aligned to {WIDEST_ACCESS} bytes")
        is_packed, live = len(call.inputs) == 2, call.stands_for or call
        if math.prod(live.out.shape) < _FEWEST_SUMS:
            raise Unsupported(f"fewer than {_FEWEST_SUMS} results cannot show how the BLAS sums")
        tiling = next(each for each in tilings if live.out.shape[-1] <= each.up_to)
        vector = math.gcd(depth, WIDEST_ACCESS // 2)
        span = -(-depth // (_BLAS_STEP * call.slices)) * _BLAS_STEP
        out = as_rows(call.out, (), depth=1)
        numbers = (out.strides[0] * out.vector, is_packed * columns, span // vector)
        options = {**tuning.options(tiling.warps), "num_stages": tiling.stages}
        return Launch(
            linear_glu,
            programs=-(-columns // tiling.columns),
            numbers=as_int32(rows, columns, *numbers),
            constants={
                **{"WIDTH": depth, "ACT": act, "STEP": tiling.step, "OVERLAP": tiling.overlap},
                **{**tuning.constants(vector), "BLOCK": tiling.columns},
            },
            options=options | ({"launch_pdl": True} if tiling.overlap else {}),
            prepare=_with_weight_twice if is_packed else None,
            facts=(live.out.shape,),
        )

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
