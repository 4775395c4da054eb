"""LayerNorm + modulate: in one pass that mirrors eager's summation order, or in two.

CUDA's eager kernel gives a row to 128 threads. Each runs Welford's update over every 128th group
of four elements; the states are then folded pairwise, lanes first and warps second. Below, one
position along a tile's last axis stands for one of those threads.
"""

import dataclasses

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from portable_fusions.kernels import pointwise
from portable_fusions.kernels.common import Tuning, as_int32, entry_point, load, rounded, seek
from portable_fusions.kernels.pointwise import gated, modulated
from portable_fusions.kernels.rowwise import (
    NO_STATISTICS,
    check_groups_of_four,
    lines,
    quarters,
    rsqrt,
)
from portable_fusions.layout import as_rows, dense
from portable_fusions.spec import Arguments, Call, Kernel, Launch, Scalars, Tensors

WIDEST_ROW = 16_384  # the statistics are unrolled over the row
# A row of up to this many steps stays in registers. A wider one is read again, from cache, since
# Triton's compile time grows with the cube of the accesses that are unrolled.
MOST_STEPS_HELD = tl.constexpr(12)


@triton.jit
def push(tile: tl.tensor, mean: tl.tensor, m2: tl.tensor, SEEN: tl.constexpr) -> tl.tuple:
    """Welford's update of each thread with its next four elements, after SEEN earlier ones."""
    values = quarters(tile)
    for i in tl.static_range(4):
        delta = values[i] - mean
        mean = tl.fma(delta, 1.0 / (SEEN + i + 1), mean)
        m2 = tl.fma(delta, values[i] - mean, m2)
    return mean, m2


@triton.jit
def partner(values: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """The integer held by thread ``t ^ OFFSET``. A sum over two compiles to one shuffle."""
    pairs = tl.reshape(values, (values.shape[0], values.shape[1] // (2 * OFFSET), 2, OFFSET))
    return tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, values.shape)


@triton.jit
def fold(
    mean: tl.tensor, m2: tl.tensor, count: tl.tensor, OFFSET: tl.constexpr, EQUAL: tl.constexpr
) -> tl.tuple:
    """One level of eager's tree: the lower thread b takes in the upper thread a.

    The formula is not symmetric, so both threads compute it in that order and end with the same
    state. EQUAL is the count of every thread if they all agree, and 0 if not.
    """
    # One 64-bit exchange needs half the barriers of two.
    state = m2.to(tl.uint32, bitcast=True).to(tl.uint64) << 32
    other = partner(state | mean.to(tl.uint32, bitcast=True).to(tl.uint64), OFFSET)
    other_mean = other.to(tl.uint32).to(tl.float32, bitcast=True)
    other_m2 = (other >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    upper = (tl.arange(0, mean.shape[1])[None, :] & OFFSET) != 0
    if EQUAL:
        count_a = tl.full(mean.shape, EQUAL, tl.float32)
        count_b = count_a
        inverse = 1.0 / (2 * EQUAL)
    else:
        other_count = partner(count, OFFSET)
        count_a = tl.where(upper, count, other_count).to(tl.float32)
        count_b = tl.where(upper, other_count, count).to(tl.float32)
        count += other_count
        inverse = tl.div_rn(1.0, tl.maximum(count, 1).to(tl.float32))
    mean_a = tl.where(upper, mean, other_mean)
    mean_b = tl.where(upper, other_mean, mean)
    delta = mean_b - mean_a
    share_b = count_b * inverse
    mean = tl.fma(mean_a, count_a * inverse, share_b * mean_b)
    return mean, tl.fma(share_b, delta * delta * count_a, m2 + other_m2), count


@triton.jit
def moments(
    tiles: tl.tuple, WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """The row's mean and its sum of squared deviations, in every thread."""
    STEP: tl.constexpr = 4 * THREADS
    mean = tl.zeros((tiles[0].shape[0], THREADS), tl.float32)
    m2 = tl.zeros(mean.shape, tl.float32)
    count = tl.full(mean.shape, WIDTH // STEP * 4, tl.int32)
    for i in tl.static_range(WIDTH // STEP):
        mean, m2 = push(tiles[i], mean, m2, 4 * i)
    if WIDTH % STEP:
        has_tail = 4 * tl.arange(0, THREADS)[None, :] < WIDTH % STEP
        tail_mean, tail_m2 = push(tiles[WIDTH // STEP], mean, m2, WIDTH // STEP * 4)
        mean = tl.where(has_tail, tail_mean, mean)
        m2 = tl.where(has_tail, tail_m2, m2)
        count = tl.where(has_tail, count + 4, count)

    EQUAL: tl.constexpr = 0 if WIDTH % STEP else WIDTH // THREADS
    for level in tl.static_range(6):
        if LANES >> level > 1:
            mean, m2, count = fold(mean, m2, count, LANES >> level + 1, EQUAL << level)
    for level in tl.static_range(5):
        if THREADS >> level > LANES:
            mean, m2, count = fold(mean, m2, count, THREADS >> level + 1, EQUAL * LANES << level)
    return mean, m2


@triton.jit
def spread(values: tl.tensor) -> tl.tensor:
    """Repeat each thread's value over its four elements."""
    fours = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], 4))
    return tl.reshape(fours, (values.shape[0], values.shape[1] * 4))


# fmt: off
@triton.jit
def normalize(
    tiles: tl.tuple, x: tl.tensor, out: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    statistics: tl.tensor, eps: tl.tensor, record: tl.tensor,
    WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr, BY_BITS: tl.constexpr,
) -> None:
    """Store r(q(q(rstd * (x - mean)) * q(1 + scale)) + shift), rstd = rsqrt(m2 / WIDTH + eps).

    ``tiles`` holds the rows at ``x``. With ``record``, their mean and rstd go to ``statistics``.
    """
    STEP: tl.constexpr = 4 * THREADS
    STEPS: tl.constexpr = (WIDTH + STEP - 1) // STEP
    columns = tl.arange(0, STEP)[None, :]
    mean, m2 = moments(tiles, WIDTH, THREADS, LANES)
    rstd = rsqrt(tl.div_rn(m2, WIDTH * 1.0) + eps)
    means, rstds = spread(mean), spread(rstd)

    if STEPS <= MOST_STEPS_HELD:
        # No load can move above a store that might alias it, so all the stores come last.
        results: tl.tuple = ()
        for i in tl.static_range(STEPS):
            at = i * STEP + columns
            results += (finish(tiles[i], means, rstds, out, scale, shift, at, WIDTH, BY_BITS),)
        for i in tl.static_range(STEPS):
            at = i * STEP + columns
            tl.store(out + at, results[i], at < WIDTH)
    else:
        for start in range(0, WIDTH, STEP):
            at = start + columns
            tile = load(x + at, at < WIDTH)
            result = finish(tile, means, rstds, out, scale, shift, at, WIDTH, BY_BITS)
            tl.store(out + at, result, at < WIDTH)

    if record != 0:
        slot = tl.arange(0, THREADS)[None, :]
        tl.store(statistics + slot, tl.where(slot == 0, mean, rstd), slot < 2)


@triton.jit
def finish(
    tile: tl.tensor, mean: tl.tensor, rstd: tl.tensor,
    out: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    at: tl.tensor, WIDTH: tl.constexpr, BY_BITS: tl.constexpr,
) -> tl.tensor:
    """Normalize and modulate the tile at columns ``at``."""
    INNER: tl.constexpr = scale.dtype.element_ty
    DTYPE: tl.constexpr = out.dtype.element_ty
    normed = rounded(rstd * (tile - mean), INNER, BY_BITS)
    scales, shifts = load(scale + at, at < WIDTH), load(shift + at, at < WIDTH)
    return modulated(normed, scales, shifts, INNER, DTYPE, BY_BITS).to(DTYPE)


@entry_point
def layer_norm_modulate(
    out: tl.tensor, x: tl.tensor, scale: tl.tensor, shift: tl.tensor, statistics: tl.tensor,
    eps: tl.float32, record: tl.int32,
    total: tl.int32, rows: tl.int32,
    out_batch: tl.int32, out_row: tl.int32,
    x_batch: tl.int32, x_row: tl.int32,
    scale_batch: tl.int32, scale_row: tl.int32,
    shift_batch: tl.int32, shift_row: tl.int32,
    WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, BY_BITS: tl.constexpr,
) -> None:
    """``normalize`` of x."""
    line = lines(total, BLOCK)
    place = (line // rows, line % rows, 0)
    x = seek(x, x_batch, x_row, place, VECTOR)
    tiles: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, 4 * THREADS):
        at = start + tl.arange(0, 4 * THREADS)[None, :]
        tiles += (load(x + at, at < WIDTH),)
    normalize(
        tiles, x, seek(out, out_batch, out_row, place, VECTOR),
        seek(scale, scale_batch, scale_row, place, VECTOR),
        seek(shift, shift_batch, shift_row, place, VECTOR),
        statistics + 2 * line[:, None], eps, record, WIDTH, THREADS, LANES, BY_BITS,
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
    WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, BY_BITS: tl.constexpr,
) -> None:
    """residual = r(x + r(gate * update)), and ``normalize`` of that."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    STEP: tl.constexpr = 4 * THREADS
    line = lines(total, BLOCK)
    place = (line // rows, line % rows, 0)
    residual = seek(residual, out_batch, out_row, place, VECTOR)
    x = seek(x, x_batch, x_row, place, VECTOR)
    gate = seek(gate, gate_batch, gate_row, place, VECTOR)
    update = seek(update, update_batch, update_row, place, VECTOR)
    tiles: tl.tuple = ()
    for start in tl.static_range(0, WIDTH, STEP):
        at = start + tl.arange(0, STEP)[None, :]
        xs, updates = load(x + at, at < WIDTH), load(update + at, at < WIDTH)
        tiles += (gated(xs, load(gate + at, at < WIDTH), updates, DTYPE, DTYPE, BY_BITS),)
    for start in tl.static_range(0, WIDTH, STEP):
        at = start + tl.arange(0, STEP)[None, :]
        tl.store(residual + at, tiles[start // STEP], at < WIDTH)
    normalize(
        tiles, residual, seek(out, out_batch, out_row, place, VECTOR),
        seek(scale, scale_batch, scale_row, place, VECTOR),
        seek(shift, shift_batch, shift_row, place, VECTOR),
        statistics + 2 * line[:, None], eps, record, WIDTH, THREADS, LANES, BY_BITS,
    )
# fmt: on


def _with_statistics(launch: Launch, statistics: torch.Tensor, record: int = 1) -> Launch:
    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        return (*tensors, statistics), (*scalars, record)

    return dataclasses.replace(launch, prepare=prepare)


def one_pass(op: str, tuning: Tuning, *, threads: int, lanes: int) -> Kernel:
    """Mirror an eager kernel that has ``threads`` threads to a row, in warps of ``lanes``."""

    def plan(call: Call) -> Launch:
        rows = as_rows(call.out, call.inputs)
        source, widest = layer_norm_modulate, WIDEST_ROW
        if call.others:  # its rows cannot be read again: other threads may not have stored
            source, widest = residual_layer_norm_modulate, MOST_STEPS_HELD.value * 4 * threads
        check_groups_of_four(rows.width, widest, x=call.inputs[0])
        launch = Launch(
            source,
            programs=-(-rows.count // tuning.block),
            numbers=as_int32(rows.count, rows.outer[1], *rows.strides),
            constants={
                "WIDTH": rows.width,
                "THREADS": threads,
                "LANES": lanes,
                **tuning.constants(rows.vector),
            },
            options=tuning.options,
        )
        return _with_statistics(launch, NO_STATISTICS, record=0)

    return Kernel(f"{op}.one_pass", plan, recording=_with_statistics)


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
