"""Pointwise kernels. r() rounds to the result's dtype; all other arithmetic is fp32.

q() rounds to the dtype of the gate or the scale: it is r(), or nothing if that operand is fp32.

The work is a flat list of aligned vectors, so neither the width nor the length is compiled in.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from portable_fusions.kernels import sycl
from portable_fusions.kernels.common import (
    Tuning,
    as_int32,
    entry_point,
    load,
    load_once,
    rounded,
    seek,
)
from portable_fusions.layout import WIDEST_ACCESS, as_rows
from portable_fusions.spec import Call, Kernel, Launch, Unsupported

_HOST_BOUND = 2**21  # elements below which launching takes longer than running


@triton.jit
def locate(total: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The batch, row and column of this program's vectors, and which of them exist."""
    index = tl.program_id(0).to(tl.uint32) * BLOCK + tl.arange(0, BLOCK).to(tl.uint32)
    line = index // columns.to(tl.uint32)
    batch = line // rows.to(tl.uint32)
    place = (batch, line - batch * rows.to(tl.uint32), index - line * columns.to(tl.uint32))
    return place, (index < total.to(tl.uint32))[:, None]


@triton.jit
def activated(x: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """silu:  x / (1 + exp(-x))
    gelu:  (0.5 * x) * (1 + tanh(sqrt(2 / pi) * fma(0.044715, x * x * x, x)))

    A quick silu takes the hardware's approximate exp and division, which is exact only where r()
    hides their error. The gate settles that for a 16-bit dtype, by trying every value. The sycl
    ones take Intel's built-in exp and tanh.
    """
    if ACT == "quick silu":
        result = x / (1.0 + tl.exp(-x))
    elif ACT == "silu":
        result = tl.div_rn(x, 1.0 + libdevice.exp(-x))
    elif ACT == "sycl silu":
        result = tl.div_rn(x, 1.0 + sycl.exp(-x))
    else:
        inner = 0.7978845608028654 * tl.fma(0.044715, x * x * x, x)
        tanh = sycl.tanh(inner) if ACT == "sycl gelu" else libdevice.tanh(inner)
        result = 0.5 * x * (1.0 + tanh)
    return result


@triton.jit
def activated_times(
    gate: tl.tensor, up: tl.tensor, DTYPE: tl.constexpr, GUARD: tl.constexpr, ACT: tl.constexpr
) -> tl.tensor:
    """r(r(activated(gate)) * up)"""
    return rounded(rounded(activated(gate, ACT), DTYPE, GUARD) * up, DTYPE, GUARD)


# fmt: off
@triton.jit
def modulated(
    x: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    INNER: tl.constexpr, DTYPE: tl.constexpr, GUARD: tl.constexpr,
) -> tl.tensor:
    """r(q(x * q(1 + scale)) + shift)"""
    scaled = rounded(x * rounded(1.0 + scale, INNER, GUARD), INNER, GUARD)
    return rounded(scaled + shift, DTYPE, GUARD)


@triton.jit
def gated(
    x: tl.tensor, gate: tl.tensor, update: tl.tensor,
    INNER: tl.constexpr, DTYPE: tl.constexpr, GUARD: tl.constexpr,
) -> tl.tensor:
    """r(x + q(gate * update))"""
    return rounded(x + rounded(gate * update, INNER, GUARD), DTYPE, GUARD)


@entry_point
def glu(
    out: tl.tensor, gate: tl.tensor, up: tl.tensor,
    total: tl.int32, rows: tl.int32, columns: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    gate_batch: tl.int32, gate_row: tl.int32,
    up_batch: tl.int32, up_row: tl.int32,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr, ACT: tl.constexpr,
) -> None:
    """r(r(activated(gate)) * up)"""
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    gates = load(seek(gate, gate_batch, gate_row, place, VECTOR) + lanes, inside)
    ups = load(seek(up, up_batch, up_row, place, VECTOR) + lanes, inside)
    result = activated_times(gates, ups, out.dtype.element_ty, GUARD, ACT)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, result, inside)


@entry_point
def packed_glu(
    out: tl.tensor, x: tl.tensor,
    total: tl.int32, rows: tl.int32, columns: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr, ACT: tl.constexpr,
) -> None:
    """r(r(activated(gate)) * up), where each row of x is a row of gate and then a row of up."""
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    gate = seek(x, x_batch, x_row, place, VECTOR) + lanes
    up = gate + columns.to(tl.int64) * VECTOR
    gates, ups = load(gate, inside), load(up, inside)
    result = activated_times(gates, ups, out.dtype.element_ty, GUARD, ACT)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, result, inside)


@entry_point
def gated_residual(
    out: tl.tensor, x: tl.tensor, gate: tl.tensor, update: tl.tensor,
    total: tl.int32, rows: tl.int32, columns: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    gate_batch: tl.int32, gate_row: tl.int32,
    update_batch: tl.int32, update_row: tl.int32,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """r(x + q(gate * update))"""
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    xs = load_once(seek(x, x_batch, x_row, place, VECTOR) + lanes, inside)
    updates = load_once(seek(update, update_batch, update_row, place, VECTOR) + lanes, inside)
    gates = load(seek(gate, gate_batch, gate_row, place, VECTOR) + lanes, inside)
    result = gated(xs, gates, updates, gate.dtype.element_ty, out.dtype.element_ty, GUARD)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, result, inside)


@entry_point
def modulate(
    out: tl.tensor, x: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    total: tl.int32, rows: tl.int32, columns: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    scale_batch: tl.int32, scale_row: tl.int32,
    shift_batch: tl.int32, shift_row: tl.int32,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """r(q(x * q(1 + scale)) + shift)"""
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    xs = load(seek(x, x_batch, x_row, place, VECTOR) + lanes, inside)
    scales = load(seek(scale, scale_batch, scale_row, place, VECTOR) + lanes, inside)
    shifts = load(seek(shift, shift_batch, shift_row, place, VECTOR) + lanes, inside)
    result = modulated(xs, scales, shifts, scale.dtype.element_ty, out.dtype.element_ty, GUARD)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, result, inside)


@entry_point
def gelu_tanh(
    out: tl.tensor, x: tl.tensor,
    total: tl.int32, rows: tl.int32, columns: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr, ACT: tl.constexpr,
) -> None:
    """r(activated(x)), for a gelu"""
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    xs = load(seek(x, x_batch, x_row, place, VECTOR) + lanes, inside)
    result = rounded(activated(xs, ACT), out.dtype.element_ty, GUARD)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, result, inside)


@entry_point
def copy(
    out: tl.tensor, x: tl.tensor,
    total: tl.int32, rows: tl.int32, columns: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """x, a vector at a time. Eager copies into a column slice an element at a time."""
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    xs = tl.load(seek(x, x_batch, x_row, place, VECTOR) + lanes, inside)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, xs, inside)
# fmt: on


def planner(source: Any, tuning: Tuning, **constants: Any) -> Callable[[Call], Launch]:
    """Plan calls of a kernel whose parameters are laid out like those above."""

    def plan(call: Call) -> Launch:
        rows = as_rows(call.out, call.inputs)
        columns = rows.width // rows.vector
        total = rows.count * columns
        access = rows.vector * call.out.dtype.itemsize
        # Two bytes at a time, addressing costs more than fusing saves over eager's flat kernels.
        is_flat = all(
            (v.shape, v.strides) == (call.out.shape, call.out.strides) for v in call.inputs
        )
        if access == 2 and is_flat and total > _HOST_BOUND:
            raise Unsupported("eager is faster on an odd width or offset: use a multiple of 8")
        block = tuning.block * min(4, WIDEST_ACCESS // access)  # short accesses need more in flight
        return Launch(
            source,
            programs=-(-total // block),
            numbers=as_int32(total, rows.outer[1], columns, *rows.strides),
            constants={**tuning.constants(rows.vector), "BLOCK": block, **constants},
            options=tuning.options(),
        )

    return plan


def kernel(op: str, source: Any, tuning: Tuning) -> Kernel:
    return Kernel(op, planner(source, tuning))


def activation(op: str, source: Any, tuning: Tuning, act: str) -> Kernel:
    return Kernel(op, planner(source, tuning, ACT=act))


def quick_silu(op: str, source: Any, tuning: Tuning) -> Kernel:
    """A SwiGLU kernel with the cheaper SiLU, which misses two fp16 values but no bf16 one."""
    plan = planner(source, tuning, ACT="quick silu")
    return Kernel(f"{op}.quick", plan, dtypes=(torch.bfloat16,))
