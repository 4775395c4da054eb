"""A row's sum or maximum, in the order of eager's reductions or of its fused RMSNorm.

``orders.Tree`` explains THREADS, ACROSS, PAIRED and VECTOR.
"""

import triton
import triton.language as tl

from portable_fusions.kernels.tiles import pairs, quarters, steps_of


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, FMA: tl.constexpr) -> tl.tensor:
    return tl.fma(a, b, total) if FMA else total + a * b


@triton.jit
def folded(totals: tl.tensor, ACROSS: tl.constexpr, PAIRED: tl.constexpr) -> tl.tensor:
    """Add up each row's threads."""
    ROWS: tl.constexpr = totals.shape[0]
    USED: tl.constexpr = ACROSS if ACROSS < totals.shape[1] else totals.shape[1]
    GROUPS: tl.constexpr = totals.shape[1] // USED
    # A sum over an axis of two has only one order.
    for level in tl.static_range(10):
        if USED >> level > PAIRED:
            totals = tl.sum(tl.reshape(totals, (ROWS, GROUPS, 2, USED >> level + 1)), 2)
        elif USED >> level > 1:
            totals = tl.sum(tl.reshape(totals, (ROWS, GROUPS, USED >> level + 1, 2)), 3)
    for level in tl.static_range(7):
        if GROUPS >> level > 1:
            totals = tl.sum(tl.reshape(totals, (ROWS, 2, GROUPS >> level + 1)), 1)
    return tl.reshape(totals, (ROWS, 1))


@triton.jit
def step_of(tile: tl.tensor, STEP: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The tile's STEP-th run of COLUMNS columns. It may lose the sign of zero, as a sum does."""
    STEPS: tl.constexpr = tile.shape[1] // COLUMNS
    runs = tl.reshape(tile, (tile.shape[0], STEPS, COLUMNS))
    return tl.sum(tl.where(tl.arange(0, STEPS)[None, :, None] == STEP, runs, 0.0), 1)


@triton.jit
def by_thread(accumulators: tl.tensor) -> tl.tensor:
    """From all threads' first accumulator, then their second and so on, to each one's four."""
    ROWS: tl.constexpr = accumulators.shape[0]
    slots = tl.reshape(accumulators, (ROWS, 4, accumulators.shape[1] // 4))
    return tl.reshape(tl.permute(slots, (0, 2, 1)), accumulators.shape)


@triton.jit
def total_of(
    accumulators: tl.tensor, ACROSS: tl.constexpr, PAIRED: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Each thread adds its VECTOR accumulators from left to right, and the threads are folded."""
    if VECTOR == 8:
        even, odd = pairs(accumulators)
        a, c, e, g = quarters(even)
        b, d, f, h = quarters(odd)
        accumulators = a + b + c + d + e + f + g + h
    elif VECTOR == 4:
        a, b, c, d = quarters(accumulators)
        accumulators = a + b + c + d
    return folded(accumulators, ACROSS, PAIRED)


@triton.jit
def sum_of_squares(
    tiles: tl.tuple, THREADS: tl.constexpr, LANES: tl.constexpr, FMA: tl.constexpr
) -> tl.tensor:
    """As the fused RMSNorm adds them. Threads beyond a narrow row only add zeros."""
    steps = steps_of(tiles, 4 * THREADS)
    for i in tl.static_range(len(steps)):
        values = quarters(steps[i])
        for j in tl.static_range(4):
            if i + j == 0:
                total = values[j] * values[j]
            else:
                total = add_product(values[j], values[j], total, FMA)
    return folded(total, LANES, 1)


@triton.jit
def greater(first: tl.tensor, second: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """One step of a maximum. Of equal values, eager keeps the first or the LAST."""
    stays = first > second if LAST else first >= second
    return tl.where(stays | (first != first), first, second)


# fmt: off
@triton.jit
def greatest(
    tile: tl.tensor, THREADS: tl.constexpr, ACROSS: tl.constexpr, PAIRED: tl.constexpr,
    VECTOR: tl.constexpr, LAST: tl.constexpr,
) -> tl.tensor:
    """Only a zero's sign depends on the order: of equal values, eager keeps the first or LAST."""
    COLUMNS: tl.constexpr = tile.shape[1]
    at = tl.arange(0, COLUMNS)[None, :]
    thread, rank = at // VECTOR % THREADS, tl.zeros(at.shape, tl.int32)
    for bit in tl.static_range(10):  # the fold that comes last decides most
        if ACROSS << bit < THREADS:
            rank = 2 * rank + (thread // (ACROSS << bit) & 1)
    rank = rank * PAIRED + thread % PAIRED
    for bit in tl.static_range(10):
        if PAIRED << bit < ACROSS:
            rank = 2 * rank + (thread // (PAIRED << bit) & 1)
    rank = (rank * VECTOR + at % VECTOR) * (COLUMNS // VECTOR // THREADS) + at // VECTOR // THREADS
    sign = (tile.to(tl.int32, bitcast=True) < 0).to(tl.int32)
    claims = tl.where(tile == 0, 2 * (rank if LAST else COLUMNS - rank) + sign, -1)
    winner = tl.max(tl.where(tile != tile, 4 * COLUMNS, claims), 1, keep_dims=True)
    value = tl.max(tl.where(tile != tile, 0.0, tile), 1, keep_dims=True)
    value = tl.where(value == 0, (winner << 31).to(tl.float32, bitcast=True), value)
    return tl.where(winner == 4 * COLUMNS, float("nan"), value)
# fmt: on
