"""A decoder's residual sum and the RMSNorm after it. r() rounds to the dtype of x."""

import triton.language as tl

from portable_fusions.kernels import heads
from portable_fusions.kernels.common import (
    Tuning,
    as_int32,
    entry_point,
    load,
    rounded,
    seek,
    times,
)
from portable_fusions.kernels.heads import scaled
from portable_fusions.kernels.orders import MeanOrder, factor_of_mean
from portable_fusions.kernels.rowwise import NO_STATISTICS, lines, rsqrt
from portable_fusions.kernels.squares import as_mean
from portable_fusions.layout import as_rows
from portable_fusions.spec import Arguments, Call, Kernel, Launch, Scalars, Tensors


# fmt: off
@entry_point
def add_and_norm(
    sums: tl.tensor, out: tl.tensor, x: tl.tensor, update: tl.tensor, weight: tl.tensor,
    rstds: tl.tensor, eps: tl.float32, factor: tl.float32, record: tl.int32, total: tl.int32,
    out_row: tl.int32, x_row: tl.int32, update_row: tl.int32, weight_row: tl.int32,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, NORM: tl.constexpr, SUM: tl.constexpr,
    THREADS: tl.constexpr, ACROSS: tl.constexpr, PAIRED: tl.constexpr, FOURS: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """y = r(x + update), and scaled(y) with an rstd of rsqrt(as_mean(y) * factor + eps)."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    line = lines(total, BLOCK)
    place, at = (line, line, 0), tl.arange(0, PADDED)[None, :]
    inside = at < WIDTH

    x, update = seek(x, 0, x_row, place, VECTOR), seek(update, 0, update_row, place, VECTOR)
    tile = tl.load(x + at, inside, other=0.0).to(tl.float32)
    tile = rounded(tile + tl.load(update + at, inside, other=0.0).to(tl.float32), DTYPE, GUARD)
    weights = load(seek(weight, 0, weight_row, place, VECTOR) + at, inside)
    squares = as_mean(tile, (x, update), WIDTH, GUARD, THREADS, ACROSS, PAIRED, FOURS)
    rstd = rsqrt(times(squares, factor, GUARD) + eps)
    normed = scaled(tile, rstd, weights, DTYPE, NORM, GUARD)
    tl.store(seek(sums, 0, out_row, place, VECTOR) + at, tile, inside)
    tl.store(seek(out, 0, out_row, place, VECTOR) + at, normed, inside)
    if record != 0:
        tl.store(rstds + line[:, None], rstd)
# fmt: on


def one_pass(op: str, tuning: Tuning, norm: str, order: MeanOrder) -> Kernel:
    def plan(call: Call) -> Launch:
        summing, facts = heads.summed_as_mean(order, call.out)
        rows = as_rows(call.out, call.inputs, depth=1)
        padded, block, warps = heads.tile_for(rows.width, tuning, is_mean=True)
        factor = factor_of_mean(rows.count, rows.width)

        def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
            return (*tensors, NO_STATISTICS), (*scalars, factor, 0)

        return Launch(
            add_and_norm,
            programs=-(-rows.count // block),
            numbers=as_int32(rows.count, *rows.strides),
            constants={
                **{"WIDTH": rows.width, "PADDED": padded, "NORM": norm, **summing},
                **{**tuning.constants(rows.vector), "BLOCK": block},
            },
            options=tuning.options(warps),
            prepare=prepare,
            facts=facts,
        )

    return Kernel(f"{op}.one_pass:{order.name}".rstrip(":"), plan, heads.recording)
