"""A row's sum of squares, added in the order of eager's fused RMSNorm or of its ``mean``."""

import triton
import triton.language as tl

from portable_fusions.kernels.common import rounded, times
from portable_fusions.kernels.rowwise import add_product, quarters

NARROW = tl.constexpr(256)


@triton.jit
def folded(totals: tl.tensor, ACROSS: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """Add up each row's threads, as an ``orders.Tree`` says."""
    ROWS: tl.constexpr = totals.shape[0]
    USED: tl.constexpr = ACROSS if ACROSS < totals.shape[1] else totals.shape[1]
    GROUPS: tl.constexpr = totals.shape[1] // USED
    # A sum over an axis of two has only one order.
    for level in tl.static_range(10):
        if USED >> level > PAIRED:
            totals = tl.sum(tl.reshape(totals, (ROWS, GROUPS, 2, USED >> level + 1)), 2)
        elif USED >> level > 1:
            totals = tl.sum(tl.reshape(totals, (ROWS, GROUPS, USED >> level + 1, 2)), 3)
    for level in tl.static_range(5):
        if GROUPS >> level > 1:
            totals = tl.sum(tl.reshape(totals, (ROWS, 2, GROUPS >> level + 1)), 1)
    return tl.reshape(totals, (ROWS, 1))


@triton.jit
def as_fused_norm(tile: tl.tensor, LANES: tl.constexpr, FMA: tl.constexpr) -> tl.tensor:
    """A thread has four neighbouring elements. Threads beyond a narrow row only add zeros."""
    a, b, c, d = quarters(tile)
    total = add_product(c, c, add_product(b, b, a * a, FMA), FMA)
    return folded(add_product(d, d, total, FMA), LANES, 1)


# fmt: off
@triton.jit
def as_mean(
    tile: tl.tensor, terms: tl.tuple, WIDTH: tl.constexpr, GUARD: tl.constexpr,
    THREADS: tl.constexpr, ACROSS: tl.constexpr, PAIRED: tl.constexpr, FOURS: tl.constexpr,
) -> tl.tensor:
    """The sum of the rounded squares, as an ``orders.Tree`` says.

    A row above NARROW must be the tile's only one. Threads read it again from the cache: it is
    at the one pointer in ``terms``, or is the rounded sum of what is at the two.
    """
    STRIDE: tl.constexpr = THREADS * (4 if FOURS else 1)
    STEPS: tl.constexpr = tile.shape[1] // STRIDE
    totals = tl.zeros((tile.shape[0], STRIDE), tl.float32)
    if STEPS == 1:
        totals = times(tile, tile, GUARD)
    elif WIDTH <= NARROW:
        squares = tl.reshape(times(tile, tile, GUARD), (tile.shape[0], STEPS, STRIDE))
        for step in tl.static_range(STEPS):
            totals += tl.sum(tl.where(tl.arange(0, STEPS)[None, :, None] == step, squares, 0.0), 1)
    else:
        for step in range((WIDTH + STRIDE - 1) // STRIDE):
            at = step * STRIDE + tl.arange(0, STRIDE)[None, :]
            values = tl.load(terms[0] + at, at < WIDTH, other=0.0).to(tl.float32)
            if len(terms) == 2:
                values += tl.load(terms[1] + at, at < WIDTH, other=0.0).to(tl.float32)
                values = rounded(values, terms[0].dtype.element_ty, GUARD)
            totals += times(values, values, GUARD)
    if FOURS:
        a, b, c, d = quarters(totals)
        totals = a + b + c + d
    total = folded(totals, ACROSS, PAIRED)
    if WIDTH > NARROW:  # a tensor's layout would spread to the tile, and take minutes to compile
        total = tl.sum(total)
    return total
# fmt: on
