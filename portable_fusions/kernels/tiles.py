"""Taking tiles of ``[rows, columns]`` apart and joining them, in registers."""

import triton
import triton.language as tl


@triton.jit
def pairs(tile: tl.tensor) -> tl.tuple:
    """The even columns, and the odd ones."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def interleaved(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    both = tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2))
    return tl.split(tl.permute(both, (0, 2, 1)))


@triton.jit
def quarters(tile: tl.tensor) -> tl.tuple:
    """Each row's first, second, third and fourth of every four elements: one eager thread's."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def span(START: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The hint keeps four elements of a step to a thread, as eager has them, so none must move."""
    return START + tl.max_contiguous(tl.multiple_of(tl.arange(0, COLUMNS), 4), 4)[None, :]


@triton.jit
def _halved(tiles: tl.tuple) -> tl.tuple:
    parts: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        first, second = halves(tiles[i])
        parts += (first, second)
    return parts


@triton.jit
def _cut(tile: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = (tile,)
    for level in tl.static_range(3):
        if tile.shape[1] >> level > STEP:
            parts = _halved(parts)
    return parts


@triton.jit
def steps_of(tiles: tl.tuple, STEP: tl.constexpr) -> tl.tuple:
    """The tiles, cut into pieces of STEP columns."""
    steps: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        steps += _cut(tiles[i], STEP)
    return steps


@triton.jit
def spread(values: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A value that every thread holds, in a shape that broadcasts to a tile."""
    ROWS: tl.constexpr = values.shape[0]
    THREADS: tl.constexpr = values.shape[1]
    if COLUMNS >= 4 * THREADS:  # each thread repeats it over its own elements, so none must move
        STEPS: tl.constexpr = COLUMNS // (4 * THREADS)
        fours = tl.broadcast_to(values[:, None, :, None], (ROWS, STEPS, THREADS, 4))
        result = tl.reshape(fours, (ROWS, COLUMNS))
    else:
        bits = tl.max(values.to(tl.int32, bitcast=True), 1, keep_dims=True)
        result = bits.to(tl.float32, bitcast=True)
    return result
