"""A row's mean and variance, as eager's LayerNorm computes them on any vendor's GPU.

Eager gives a row to THREADS threads. Each runs Welford's update over every THREADS-th group of four
elements; the states are then folded pairwise, lanes first and waves second. Below, one position
along a tile's last axis stands for one of those threads. ``orders.NormOrder`` has the variations.
A short row's tile leaves out the threads that have no element.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from portable_fusions.kernels.sums import add_product
from portable_fusions.kernels.tiles import quarters, steps_of


@triton.jit
def hardware_reciprocal(count: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """The ``zero`` is unknown to the compiler, which would fold a constant to its IEEE value."""
    return libdevice.fast_dividef(1.0, count + zero)


# fmt: off
@triton.jit
def push(
    tile: tl.tensor, mean: tl.tensor, m2: tl.tensor, zero: tl.tensor,
    SEEN: tl.constexpr, HARDWARE: tl.constexpr, FMA: tl.constexpr,
) -> tl.tuple:
    """Welford's update of each thread with its next four elements, after SEEN earlier ones."""
    values = quarters(tile)
    for i in tl.static_range(4):
        delta = values[i] - mean
        inverse = hardware_reciprocal(SEEN + i + 1.0, zero) if HARDWARE else 1.0 / (SEEN + i + 1)
        mean = tl.fma(delta, inverse, mean)
        m2 = add_product(delta, values[i] - mean, m2, FMA)
    return mean, m2


@triton.jit
def partner(values: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """The integer held by thread ``t ^ OFFSET``. A sum over two compiles to one shuffle."""
    pairs = tl.reshape(values, (values.shape[0], values.shape[1] // (2 * OFFSET), 2, OFFSET))
    return tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, values.shape)


@triton.jit
def fold(
    mean: tl.tensor, m2: tl.tensor, count: tl.tensor, zero: tl.tensor,
    OFFSET: tl.constexpr, EQUAL: tl.constexpr, HARDWARE: tl.constexpr, SWAP: tl.constexpr,
) -> tl.tuple:
    """One level of eager's tree: the lower thread b takes in the upper thread a.

    The formula is not symmetric, so both threads compute it in that order and end with the same
    state. EQUAL is the count of every thread if they all agree, and 0 if not.
    """
    IS_REAL: tl.constexpr = OFFSET < mean.shape[1]
    state = m2.to(tl.uint32, bitcast=True).to(tl.uint64) << 32
    if IS_REAL:  # one 64-bit exchange needs half the barriers of two
        other = partner(state | mean.to(tl.uint32, bitcast=True).to(tl.uint64), OFFSET)
    else:
        other = tl.zeros(mean.shape, tl.uint64)
    other_mean = other.to(tl.uint32).to(tl.float32, bitcast=True)
    other_m2 = (other >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    upper = (tl.arange(0, mean.shape[1])[None, :] & OFFSET) != 0
    if EQUAL:
        BOTH: tl.constexpr = 2.0 * EQUAL if IS_REAL else 1.0 * EQUAL
        count_a = tl.full(mean.shape, BOTH - EQUAL, tl.float32)
        count_b = tl.full(mean.shape, EQUAL, tl.float32)
        inverse = hardware_reciprocal(BOTH, zero) if HARDWARE else 1.0 / BOTH
    else:
        other_count = partner(count, OFFSET) if IS_REAL else tl.zeros(count.shape, tl.int32)
        count_a = tl.where(upper, count, other_count).to(tl.float32)
        count_b = tl.where(upper, other_count, count).to(tl.float32)
        count += other_count
        both = tl.maximum(count, 1).to(tl.float32)
        inverse = hardware_reciprocal(both, zero) if HARDWARE else tl.div_rn(1.0, both)
    mean_a = tl.where(upper, mean, other_mean)
    mean_b = tl.where(upper, other_mean, mean)
    delta = mean_b - mean_a
    share_a, share_b = count_a * inverse, count_b * inverse
    if SWAP:
        mean = tl.fma(mean_b, share_b, share_a * mean_a)
    else:
        mean = tl.fma(mean_a, share_a, share_b * mean_b)
    return mean, tl.fma(share_b, delta * delta * count_a, m2 + other_m2), count


@triton.jit
def moments(
    tiles: tl.tuple, zero: tl.tensor,
    WIDTH: tl.constexpr, USED: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr,
    HARDWARE: tl.constexpr, FMA: tl.constexpr, SWAP: tl.constexpr,
) -> tl.tuple:
    """The row's mean and its sum of squared deviations, in each of the USED threads."""
    STEP: tl.constexpr = 4 * USED
    tiles = steps_of(tiles, STEP)
    WHOLE: tl.constexpr = WIDTH // STEP
    mean = tl.zeros((tiles[0].shape[0], USED), tl.float32)
    m2 = tl.zeros(mean.shape, tl.float32)
    count = tl.full(mean.shape, 4 * WHOLE, tl.int32)
    for i in tl.static_range(WHOLE):
        mean, m2 = push(tiles[i], mean, m2, zero, 4 * i, HARDWARE, FMA)
    if WIDTH % STEP:
        has_tail = 4 * tl.arange(0, USED)[None, :] < WIDTH % STEP
        tail_mean, tail_m2 = push(tiles[WHOLE], mean, m2, zero, 4 * WHOLE, HARDWARE, FMA)
        mean = tl.where(has_tail, tail_mean, mean)
        m2 = tl.where(has_tail, tail_m2, m2)
        count = tl.where(has_tail, count + 4, count)

    EQUAL: tl.constexpr = 0 if WIDTH % STEP else WIDTH // USED
    WAVE: tl.constexpr = USED if USED < LANES else LANES
    for level in tl.static_range(6):
        if LANES >> level > 1:
            mean, m2, count = fold(
                mean, m2, count, zero, LANES >> level + 1,
                EQUAL * ((WAVE - 1 << level) // LANES + 1), HARDWARE, False,
            )
    for level in tl.static_range(7):
        if THREADS >> level > LANES:
            mean, m2, count = fold(
                mean, m2, count, zero, THREADS >> level + 1,
                EQUAL * WAVE * ((USED - 1 << level) // THREADS + 1), HARDWARE, SWAP,
            )
    return mean, m2
# fmt: on
