"""LayerNorm + modulate: in one pass that mirrors eager's summation order, or in two."""

import dataclasses
import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from portable_fusions.kernels import pointwise
from portable_fusions.kernels.common import Tuning, as_int32, entry_point, load, rounded, seek
from portable_fusions.kernels.orders import NormOrder
from portable_fusions.kernels.pointwise import gated, modulated
from portable_fusions.kernels.rowwise import NO_STATISTICS, check_groups_of_four, lines, rsqrt
from portable_fusions.kernels.welford import moments
from portable_fusions.layout import as_rows, dense
from portable_fusions.spec import Arguments, Call, Kernel, Launch, Scalars, Tensors

WIDEST_ROW = 16_384  # the statistics are unrolled over the row
# A row of up to this many steps can be HELD in registers. A wider one is read again, from cache.
_MOST_STEPS_HELD = 12


@triton.jit
def span(START: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The hint keeps four elements of a step to a thread, as eager has them, so none must move."""
    return START + tl.max_contiguous(tl.multiple_of(tl.arange(0, COLUMNS), 4), 4)[None, :]


@triton.jit
def spans(WIDTH: tl.constexpr, STEP: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """A row's columns in tiles of SPAN steps, and what is left in smaller powers of two.

    Triton's compile time grows with the cube of the accesses that are unrolled.
    """
    LONGEST: tl.constexpr = SPAN * STEP
    END: tl.constexpr = (WIDTH + STEP - 1) // STEP * STEP
    found: tl.tuple = ()
    for i in tl.static_range(END // LONGEST):
        found += (span(i * LONGEST, LONGEST),)
    for level in tl.static_range(1, 4):
        if END & LONGEST >> level:
            found += (span(END - END % (2 * LONGEST >> level), LONGEST >> level),)
    return found


@triton.jit
def halved(tiles: tl.tuple) -> tl.tuple:
    halves: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        pairs = tl.reshape(tiles[i], (tiles[i].shape[0], 2, tiles[i].shape[1] // 2))
        first, second = tl.split(tl.permute(pairs, (0, 2, 1)))
        halves += (first, second)
    return halves


@triton.jit
def steps_of(tile: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """A tile, cut into its steps."""
    parts: tl.tuple = (tile,)
    for level in tl.static_range(3):
        if tile.shape[1] >> level > STEP:
            parts = halved(parts)
    return parts


@triton.jit
def spread(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Repeat each thread's value over its four elements of each step."""
    ROWS: tl.constexpr = values.shape[0]
    THREADS: tl.constexpr = values.shape[1]
    fours = tl.broadcast_to(values[:, None, :, None], (ROWS, COLUMNS // (4 * THREADS), THREADS, 4))
    return tl.reshape(fours, (ROWS, COLUMNS))


# fmt: off
@triton.jit
def normalize(
    tiles: tl.tuple, x: tl.tensor, out: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    statistics: tl.tensor, eps: tl.tensor, record: tl.tensor,
    WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr, HELD: tl.constexpr,
    SPAN: tl.constexpr, HARDWARE: tl.constexpr, FMA: tl.constexpr, SWAP: tl.constexpr,
    GUARD: tl.constexpr,
) -> None:
    """Store r(q(q(rstd * (x - mean)) * q(1 + scale)) + shift), rstd = rsqrt(m2 / WIDTH + eps).

    ``tiles`` holds the rows at ``x``, span by span. With ``record``, their mean and rstd go to
    ``statistics``.
    """
    STEP: tl.constexpr = 4 * THREADS
    steps: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        steps += steps_of(tiles[i], STEP)
    zero = (record >> 1).to(tl.float32)
    mean, m2 = moments(steps, zero, WIDTH, THREADS, LANES, HARDWARE, FMA, SWAP)
    rstd = rsqrt(tl.div_rn(m2, WIDTH * 1.0) + eps)

    if HELD:
        # No load can move above a store that might alias it, so all the stores come last.
        columns = spans(WIDTH, STEP, SPAN)
        results: tl.tuple = ()
        for i in tl.static_range(len(tiles)):
            results += (finish(tiles[i], mean, rstd, out, scale, shift, columns[i], WIDTH, GUARD),)
        for i in tl.static_range(len(tiles)):
            tl.store(out + columns[i], results[i], columns[i] < WIDTH)
    else:
        for start in range(0, WIDTH, STEP):
            at = start + tl.arange(0, STEP)[None, :]
            tile = load(x + at, at < WIDTH)
            result = finish(tile, mean, rstd, out, scale, shift, at, WIDTH, GUARD)
            tl.store(out + at, result, at < WIDTH)

    if record != 0:
        slot = tl.arange(0, THREADS)[None, :]
        tl.store(statistics + slot, tl.where(slot == 0, mean, rstd), slot < 2)


@triton.jit
def finish(
    tile: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
    out: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    at: tl.tensor, WIDTH: tl.constexpr, GUARD: tl.constexpr,
) -> tl.tensor:
    """Normalize and modulate the tile at columns ``at``."""
    INNER: tl.constexpr = scale.dtype.element_ty
    DTYPE: tl.constexpr = out.dtype.element_ty
    means, rstds = spread(mean, at.shape[1]), spread(rstd, at.shape[1])
    normed = rounded(rstds * (tile - means), INNER, GUARD)
    scales, shifts = load(scale + at, at < WIDTH), load(shift + at, at < WIDTH)
    return modulated(normed, scales, shifts, INNER, DTYPE, GUARD).to(DTYPE)


@entry_point
def layer_norm_modulate(
    out: tl.tensor, x: tl.tensor, scale: tl.tensor, shift: tl.tensor, statistics: tl.tensor,
    eps: tl.float32, record: tl.int32,
    total: tl.int32, rows: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    scale_batch: tl.int32, scale_row: tl.int32,
    shift_batch: tl.int32, shift_row: tl.int32,
    WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr, HELD: tl.constexpr,
    SPAN: tl.constexpr, HARDWARE: tl.constexpr, FMA: tl.constexpr, SWAP: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """``normalize`` of x."""
    line = lines(total, BLOCK)
    place = (line // rows, line % rows, 0)
    x = seek(x, x_batch, x_row, place, VECTOR)
    columns = spans(WIDTH, 4 * THREADS, SPAN)
    tiles: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        tiles += (load(x + columns[i], columns[i] < WIDTH),)
    normalize(
        tiles, x, seek(out, out_batch, out_row, place, VECTOR),
        seek(scale, scale_batch, scale_row, place, VECTOR),
        seek(shift, shift_batch, shift_row, place, VECTOR),
        statistics + 2 * line[:, None], eps, record,
        WIDTH, THREADS, LANES, HELD, SPAN, HARDWARE, FMA, SWAP, GUARD,
    )


@entry_point
def residual_layer_norm_modulate(
    residual: tl.tensor, out: tl.tensor,
    x: tl.tensor, gate: tl.tensor, update: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    statistics: tl.tensor, eps: tl.float32, record: tl.int32,
    total: tl.int32, rows: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    gate_batch: tl.int32, gate_row: tl.int32,
    update_batch: tl.int32, update_row: tl.int32,
    scale_batch: tl.int32, scale_row: tl.int32,
    shift_batch: tl.int32, shift_row: tl.int32,
    WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr, HELD: tl.constexpr,
    SPAN: tl.constexpr, HARDWARE: tl.constexpr, FMA: tl.constexpr, SWAP: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """residual = r(x + r(gate * update)), and ``normalize`` of that."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    line = lines(total, BLOCK)
    place = (line // rows, line % rows, 0)
    residual = seek(residual, out_batch, out_row, place, VECTOR)
    x = seek(x, x_batch, x_row, place, VECTOR)
    gate = seek(gate, gate_batch, gate_row, place, VECTOR)
    update = seek(update, update_batch, update_row, place, VECTOR)
    columns = spans(WIDTH, 4 * THREADS, SPAN)
    tiles: tl.tuple = ()
    for i in tl.static_range(len(columns)):
        at = columns[i]
        xs, updates = load(x + at, at < WIDTH), load(update + at, at < WIDTH)
        tiles += (gated(xs, load(gate + at, at < WIDTH), updates, DTYPE, DTYPE, GUARD),)
    for i in tl.static_range(len(columns)):
        tl.store(residual + columns[i], tiles[i], columns[i] < WIDTH)
    normalize(
        tiles, residual, seek(out, out_batch, out_row, place, VECTOR),
        seek(scale, scale_batch, scale_row, place, VECTOR),
        seek(shift, shift_batch, shift_row, place, VECTOR),
        statistics + 2 * line[:, None], eps, record,
        WIDTH, THREADS, LANES, HELD, SPAN, HARDWARE, FMA, SWAP, GUARD,
    )
# fmt: on


def _with_statistics(launch: Launch, statistics: torch.Tensor, record: int = 1) -> Launch:
    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        return (*tensors, statistics), (*scalars, record)

    return dataclasses.replace(launch, prepare=prepare)


def one_pass(op: str, tuning: Tuning, order: NormOrder) -> Kernel:
    """Mirror an eager kernel that sums in this order."""

    def plan(call: Call) -> Launch:
        rows = as_rows(call.out, call.inputs)
        check_groups_of_four(rows.width, WIDEST_ROW, x=call.inputs[0])
        # Eager normalizes x before it broadcasts it.
        threads, facts = order.threads_for(math.prod(call.inputs[0].shape[:-1]), rows.width)
        itemsize = max(view.dtype.itemsize for view in call.inputs)
        held = 4 * threads * min(_MOST_STEPS_HELD, tuning.held_bytes // (4 * itemsize))
        if call.others:  # its rows cannot be read again: other threads may not have stored
            check_groups_of_four(rows.width, held)
        launch = Launch(
            residual_layer_norm_modulate if call.others else layer_norm_modulate,
            programs=-(-rows.count // tuning.rows),
            numbers=as_int32(rows.count, rows.outer[1], *rows.strides),
            constants={
                **{"WIDTH": rows.width, "THREADS": threads, "LANES": order.lanes},
                "HELD": rows.width <= held,
                "SPAN": tuning.span,
                "HARDWARE": order.hardware_reciprocal,
                "FMA": not order.rounds_squares,
                "SWAP": order.swaps_across_waves,
                **{**tuning.constants(rows.vector), "BLOCK": tuning.rows},
            },
            options=tuning.options(max(1, threads // tuning.lanes)),
            facts=facts,
        )
        return _with_statistics(launch, NO_STATISTICS, record=0)

    return Kernel(f"{op}.one_pass:{order.name}".rstrip(":"), plan, recording=_with_statistics)


def two_pass(op: str, tuning: Tuning) -> Kernel:
    """Eager's own LayerNorm, whatever its order, and then one kernel for the modulation."""
    plan_modulate = pointwise.planner(pointwise.modulate, tuning)

    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        x, scale, shift = tensors
        return (F.layer_norm(x.to(scale.dtype), x.shape[-1:], eps=scalars[0]), scale, shift), ()

    def plan(call: Call) -> Launch:
        x, scale, shift = call.inputs
        launch = plan_modulate(Call(call.out, (dense(x.shape, scale.dtype), scale, shift)))
        return dataclasses.replace(launch, prepare=prepare)

    return Kernel(f"{op}.two_pass", plan)
