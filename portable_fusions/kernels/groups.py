"""GroupNorm's statistics, in eager's order and spread over the whole GPU.

Eager gives each group one block of THREADS threads, which take its elements in turn, VECTOR at a
time. Each runs Welford's update by itself, so any program can do its work. A second kernel merges
their states. ``orders.GroupOrder`` has the variations.
"""

import triton
import triton.language as tl

from portable_fusions.kernels.common import rounded, rsqrt
from portable_fusions.kernels.tiles import halves
from portable_fusions.kernels.welford import partner


# fmt: off
@triton.jit
def _loaded(
    x: tl.tensor, left: tl.tensor, STEP: tl.constexpr, VECTOR: tl.constexpr, AHEAD: tl.constexpr
) -> tl.tuple:
    """Each thread's next AHEAD elements, of those that are ``left``."""
    values: tl.tuple = ()
    for i in tl.static_range(AHEAD):
        at = i // VECTOR * STEP + i % VECTOR
        values += (tl.load(x + at, at < left, other=0.0),)
    return values


@triton.jit
def _pushed(
    values: tl.tuple, mean: tl.tensor, m2: tl.tensor, least: tl.tensor, seen: tl.tensor,
    left: tl.tensor, STEP: tl.constexpr, VECTOR: tl.constexpr, IS_LAST: tl.constexpr,
) -> tl.tuple:
    """Welford's update with each value. ``least`` follows the smallest difference that is not 0.

    A true division has a branch, which the next update would wait for. A product with a rough
    reciprocal, corrected by its remainder, rounds alike for a count up to 2**18, unless the
    quotient is subnormal or not finite.
    """
    for i in tl.static_range(len(values)):
        value, negated = values[i].to(tl.float32), -1.0 - i - seen  # of the count
        inverse, delta = tl.rsqrt(negated * negated), value - mean  # quicker than 1 / count
        if IS_LAST:
            is_inside = i // VECTOR * STEP + i % VECTOR < left
            inverse = tl.where(is_inside, inverse, 0.0)
        rough = delta * inverse
        mean += tl.fma(tl.fma(rough, negated, delta), inverse, rough)
        grown = tl.fma(delta, value - mean, m2)
        m2 = tl.where(is_inside, grown, m2) if IS_LAST else grown
        least = tl.minimum(least, delta.to(tl.uint32, bitcast=True) * 2 - 1)
    return mean, m2, least


@triton.jit
def _divided(
    x: tl.tensor, left: tl.tensor, length: tl.tensor, STEP: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """The same with true divisions."""
    mean, m2 = tl.zeros(left.shape, tl.float32), tl.zeros(left.shape, tl.float32)
    for start in range(0, length, STEP):
        for i in tl.static_range(VECTOR):
            value = tl.load(x + start + i, start < left, other=0.0).to(tl.float32)
            delta, count = value - mean, tl.cast(start // STEP * VECTOR + i + 1, tl.float32)
            mean = tl.where(start < left, mean + tl.div_rn(delta, count), mean)
            m2 = tl.where(start < left, tl.fma(delta, value - mean, m2), m2)
    return mean, m2


@triton.jit
def run_threads(
    states: tl.tensor, x: tl.tensor, index: tl.tensor, total: tl.tensor, length: tl.tensor,
    THREADS: tl.constexpr, VECTOR: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    """Stores the means of ``total`` threads, and then their sums of squared deviations."""
    STEP: tl.constexpr = THREADS * VECTOR
    SPAN: tl.constexpr = THREADS * AHEAD
    index = tl.minimum(index.to(tl.int32), total - 1)
    first = index % THREADS * VECTOR
    x += (index // THREADS).to(tl.int64) * length + first
    left, seen = length - first, tl.zeros((1,), tl.float32)
    mean, m2 = tl.zeros(index.shape, tl.float32), tl.zeros(index.shape, tl.float32)
    least = tl.full(index.shape, 2**31 - 1, tl.uint32)
    values = _loaded(x, left, STEP, VECTOR, AHEAD)
    for start in range(SPAN, length + 1, SPAN):
        coming = _loaded(x + start, left - start, STEP, VECTOR, AHEAD)
        tl.debug_barrier()  # or the compiler would start these loads late
        mean, m2, least = _pushed(values, mean, m2, least, seen, left, STEP, VECTOR, False)
        values, seen = coming, seen + AHEAD
    rest = left - length // SPAN * SPAN
    mean, m2, least = _pushed(values, mean, m2, least, seen, rest, STEP, VECTOR, True)
    is_sure = (least >= (127 - 100) << 24) & (tl.abs(mean) < float("inf")) & (seen < 2**18 - AHEAD)
    if tl.min(is_sure.to(tl.int32)) == 0:
        mean, m2 = _divided(x, left, length, STEP, VECTOR)
    tl.store(states + index, mean)
    tl.store(states + total + index, m2)


@triton.jit
def _merged(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Two of (mean, m2, count). The second is empty if the first is."""
    delta, count = b[0] - a[0], a[2] + b[2]
    share = tl.div_rn(b[2], count)
    mean, m2 = tl.fma(delta, share, a[0]), tl.fma(delta * delta * a[2], share, a[1] + b[1])
    return tl.where(b[2] == 0, a[0], mean), tl.where(b[2] == 0, a[1], m2), count


@triton.jit
def _folded(state: tl.tuple) -> tl.tuple:
    """Each row's columns as one, by halves."""
    for _ in tl.static_range(7):
        if state[0].shape[1] > 1:
            lower: tl.tuple = ()
            upper: tl.tuple = ()
            for i in tl.static_range(3):
                first, second = halves(state[i])
                lower, upper = lower + (first,), upper + (second,)  # noqa: RUF005 (no unpacking)
            state = _merged(lower, upper)
    return state


@triton.jit
def _partners(state: tl.tuple, OFFSET: tl.constexpr) -> tl.tuple:
    theirs: tl.tuple = ()
    for i in tl.static_range(3):
        bits = partner(state[i].to(tl.uint32, bitcast=True), OFFSET)
        theirs += (bits.to(tl.float32, bitcast=True),)
    return theirs


@triton.jit
def _folded_in_turn(state: tl.tuple, LANES: tl.constexpr) -> tl.tuple:
    """The same by neighbours, and then wave by wave. Only a wave's first lane is of use.

    Intel's Triton would give each thread all of a tile that shrinks, and spill it.
    """
    for level in tl.static_range(6):
        if 1 << level < LANES:
            state = _merged(state, _partners(state, 1 << level))
    total = _column(state, 0)
    for first in range(LANES, state[0].shape[1], LANES):
        total = _merged(total, _column(state, first))
    return total


@triton.jit
def _reshaped(state: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    mean, m2, count = state
    return mean.reshape(ROWS, COLUMNS), m2.reshape(ROWS, COLUMNS), count.reshape(ROWS, COLUMNS)


@triton.jit
def _column(state: tl.tuple, at: tl.tensor) -> tl.tuple:
    picked: tl.tuple = ()
    for i in tl.static_range(3):
        is_wanted = tl.arange(0, state[i].shape[1])[None, :] == at
        bits = tl.where(is_wanted, state[i].to(tl.int32, bitcast=True), 0)
        picked += (tl.sum(bits, 1, keep_dims=True).to(tl.float32, bitcast=True),)
    return picked


@triton.jit
def merge_threads(
    states: tl.tensor, group: tl.tensor, groups: tl.tensor, length: tl.tensor, eps: tl.tensor,
    THREADS: tl.constexpr, VECTOR: tl.constexpr, LANES: tl.constexpr, NEIGHBOURS: tl.constexpr,
) -> tl.tuple:
    """The mean and the reciprocal deviation of a column of groups."""
    ROWS: tl.constexpr = group.shape[0]
    WAVES: tl.constexpr = THREADS // LANES
    thread = tl.arange(0, THREADS)[None, :]
    count = (length // VECTOR + THREADS - 1 - thread) // THREADS * VECTOR
    states += group * THREADS + thread
    count = tl.broadcast_to(count.to(tl.float32), states.shape)
    state = tl.load(states), tl.load(states + groups * THREADS), count
    if NEIGHBOURS:
        state = _folded_in_turn(state, LANES)
    else:
        state = _folded(_reshaped(_folded(_reshaped(state, ROWS * WAVES, LANES)), ROWS, WAVES))
    return state[0], rsqrt(tl.div_rn(state[1], state[2]) + eps)


@triton.jit
def store_factors(
    scales: tl.tensor, shifts: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    mean: tl.tensor, rstd: tl.tensor, group: tl.tensor, per_sample: tl.tensor, channels: tl.tensor,
    ROUNDED_TO: tl.constexpr, GUARD: tl.constexpr, HAS_WEIGHT: tl.constexpr, HAS_BIAS: tl.constexpr,
    FMA: tl.constexpr,
) -> None:
    """For each of a group's channels. With no weight and no bias, they are its rstd and mean."""
    mean, rstd = rounded(mean, ROUNDED_TO, GUARD), rounded(rstd, ROUNDED_TO, GUARD)
    for start in range(0, channels, 64):
        channel = start + tl.arange(0, 64)[None, :]
        own, inside = group % per_sample * channels + channel, channel < channels
        scale = rstd * tl.load(weight + own, inside).to(tl.float32) if HAS_WEIGHT else rstd
        offset = tl.load(bias + own, inside).to(tl.float32) if HAS_BIAS else 0.0
        if not (HAS_WEIGHT or HAS_BIAS):
            shift = mean
        elif FMA:
            shift = tl.fma(scale, mean * -1.0, offset)
        else:
            shift = offset - rounded(scale * mean, tl.float32, GUARD)
        tl.store(scales + group * channels + channel, scale, inside)
        tl.store(shifts + group * channels + channel, shift, inside)
# fmt: on
