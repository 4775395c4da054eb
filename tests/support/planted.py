"""Kernels that are each wrong in one small way."""

import triton.language as tl

from portable_fusions.kernels import pointwise
from portable_fusions.kernels.common import Tuning, entry_point, load, rounded, seek
from portable_fusions.kernels.pointwise import locate
from portable_fusions.spec import Kernel

TUNING = Tuning(block=1024, warps=4, guard="bits")


# fmt: off
@entry_point
def _gated_residual(
    out, x, gate, update, total, rows, columns,
    out_batch, out_row, x_batch, x_row, gate_batch, gate_row, update_batch, update_row,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr, FAULT: tl.constexpr,
):
    DTYPE: tl.constexpr = out.dtype.element_ty
    place, inside = locate(total, rows, columns, BLOCK)
    lanes = tl.arange(0, VECTOR)[None, :]
    xs = load(seek(x, x_batch, x_row, place, VECTOR) + lanes, inside)
    gates = load(seek(gate, gate_batch, gate_row, place, VECTOR) + lanes, inside)
    product = gates * load(seek(update, update_batch, update_row, place, VECTOR) + lanes, inside)
    if FAULT != "missing rounding":
        product = rounded(product, DTYPE, GUARD)
    result = rounded(xs + product, DTYPE, GUARD)
    if FAULT == "lost NaN":
        result = tl.where(result != result, float("inf"), result)
    if FAULT == "lost -0":
        result = tl.where(result == 0.0, 0.0, result)
    if FAULT == "flushed subnormals":
        result = tl.where(tl.abs(result) < 1.1754943508222875e-38, result * 0.0, result)
    if FAULT == "unwritten tail":
        inside = inside & (place[2] < columns - 1)[:, None]
    if FAULT == "flattened out":
        out_row = columns
    if FAULT == "only on live data":
        result = tl.where((xs == 12288.0) & (gates == 7.0), 0.0, result)
    tl.store(seek(out, out_batch, out_row, place, VECTOR) + lanes, result, inside)
# fmt: on


def gated_residual(fault, tuning=TUNING):
    honest_plan = pointwise.planner(_gated_residual, tuning)

    def plan(call):
        launch = honest_plan(call)
        launch.constants["FAULT"] = fault
        return launch

    return Kernel("planted", plan)
