"""A row's sum of squares, added in the order of eager's fused RMSNorm or of its ``mean``."""

import math
import struct

import triton
import triton.language as tl

from portable_fusions.kernels.rowwise import quarters

NARROW = tl.constexpr(256)
_BLOCK_THREADS = 512  # the most that eager's mean starts together


@triton.jit
def halved(totals: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Add up each row's threads: upper half into lower, within each LANES and then across them."""
    ROWS: tl.constexpr = totals.shape[0]
    USED: tl.constexpr = LANES if LANES < totals.shape[1] else totals.shape[1]
    GROUPS: tl.constexpr = totals.shape[1] // USED
    # A sum over an axis of two has only one order.
    for level in tl.static_range(9):
        if USED >> level > 1:
            totals = tl.sum(tl.reshape(totals, (ROWS, GROUPS, 2, USED >> level + 1)), 2)
    for level in tl.static_range(5):
        if GROUPS >> level > 1:
            totals = tl.sum(tl.reshape(totals, (ROWS, 2, GROUPS >> level + 1)), 1)
    return tl.reshape(totals, (ROWS, 1))


@triton.jit
def as_fused_norm(tile: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """A thread has four neighbouring elements. Threads beyond a narrow row only add zeros."""
    a, b, c, d = quarters(tile)
    return halved(tl.fma(d, d, tl.fma(c, c, tl.fma(b, b, a * a))), LANES)


@triton.jit
def as_mean(
    tile: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, THREADS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Threads stride over the rounded squares: four at a time, or one in a row below 128.

    A row above NARROW must be the tile's only one. It is read again at ``x``, from the cache, which
    is quicker than handing each element to the thread that adds it.
    """
    STRIDE: tl.constexpr = THREADS * (4 if WIDTH >= 128 else 1)
    STEPS: tl.constexpr = tile.shape[1] // STRIDE
    totals = tl.zeros((tile.shape[0], STRIDE), tl.float32)
    if STEPS == 1:
        totals = tile * tile
    elif WIDTH <= NARROW:
        squares = tl.reshape(tile * tile, (tile.shape[0], STEPS, STRIDE))
        for step in tl.static_range(STEPS):
            totals += tl.sum(tl.where(tl.arange(0, STEPS)[None, :, None] == step, squares, 0.0), 1)
    else:
        for step in range((WIDTH + STRIDE - 1) // STRIDE):
            at = step * STRIDE + tl.arange(0, STRIDE)[None, :]
            values = tl.load(x + at, at < WIDTH, other=0.0).to(tl.float32)
            totals += values * values
    if WIDTH >= 128:
        a, b, c, d = quarters(totals)
        totals = a + b + c + d
    total = halved(totals, LANES)
    if WIDTH > NARROW:  # a tensor's layout would spread to the tile, and take minutes to compile
        total = tl.sum(total)
    return total


def order_of_mean(rows: int, width: int, lanes: int) -> tuple[int, int]:
    """THREADS and LANES of :func:`as_mean`. The fewer the rows, the more threads each gets."""
    if width == 2 * lanes:  # a thread that adds two elements does what the first halving would
        return width, width
    most_across, most_down = (
        min(_BLOCK_THREADS, 1 << count.bit_length() - 1)
        for count in (width // 4 if width >= 128 else width, rows)
    )
    down = min(most_down, _BLOCK_THREADS // min(most_across, lanes))
    across = min(most_across, _BLOCK_THREADS // down)
    shares_a_row = math.ceil(width / across) >= min(16 * down, 256)
    return across * (down if shares_a_row else 1), across


def factor_of_mean(rows: int, width: int) -> float:
    """``mean`` multiplies by this, which is not always 1 / width."""
    return _in_fp32(_in_fp32(rows) / _in_fp32(rows * width))


def _in_fp32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])
