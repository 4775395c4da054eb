"""CUDA's eager norms and products in plain NumPy, written apart from the kernels.

Without a GPU this stands in for eager. With one, a test holds it to the real thing.
"""

import numpy as np

THREADS, LANES = 128, 32
F32 = np.float32


def fma(a, b, c):
    return (np.asarray(a, np.float64) * b + c).astype(F32)


def _merge(lower, upper):
    (mean_b, m2_b, count_b), (mean_a, m2_a, count_a) = lower, upper
    count = count_a + count_b
    inverse = np.where(count > 0, F32(1) / count, F32(0))
    delta = mean_b - mean_a
    mean = fma(mean_a, count_a * inverse, count_b * inverse * mean_b)
    return np.stack([mean, fma(count_b * inverse, delta * delta * count_a, m2_a + m2_b), count])


@np.errstate(all="ignore")
def mean_and_variance(rows):
    """For fp32 ``[rows, width]`` with a width that is a multiple of 4."""
    state = np.zeros((3, len(rows), THREADS), F32)
    for start in range(0, rows.shape[1], 4 * THREADS):
        vectors = rows[:, start : start + 4 * THREADS].reshape(len(rows), -1, 4)
        mean, m2, count = state[:, :, : vectors.shape[1]]
        for value in np.moveaxis(vectors, 2, 0):
            delta = value - mean
            count += 1
            mean[...] = fma(delta, F32(1) / count, mean)
            m2[...] = fma(delta, value - mean, m2)
    state = state.reshape(3, len(rows), THREADS // LANES, LANES)
    for _ in ("lanes", "warps"):
        while state.shape[-1] > 1:
            state = _merge(*np.split(state, 2, axis=-1))
        state = state[..., 0]
    return state[0], state[1] / F32(rows.shape[1])


@np.errstate(all="ignore")
def mean_of_squares(rows):
    """The fused RMSNorm's, for fp32 ``[rows, width]`` with a width that is a multiple of 4."""
    totals = np.zeros((len(rows), THREADS), F32)
    for start in range(0, rows.shape[1], 4 * THREADS):
        vectors = rows[:, start : start + 4 * THREADS].reshape(len(rows), -1, 4)
        busy = totals[:, : vectors.shape[1]]
        for value in np.moveaxis(vectors, 2, 0):
            busy[...] = fma(value, value, busy)
    totals = totals.reshape(len(rows), THREADS // LANES, LANES)
    for _ in ("lanes", "warps"):
        while totals.shape[-1] > 1:
            totals = np.add(*np.split(totals, 2, axis=-1))
        totals = totals[..., 0]
    return totals / F32(rows.shape[1])


@np.errstate(all="ignore")
def complex_product(a, b):
    return fma(a.real, b.real, -(a.imag * b.imag)), fma(a.real, b.imag, a.imag * b.real)


def _halved(totals):
    while totals.shape[-1] > 1:
        totals = np.add(*np.split(totals, 2, axis=-1))
    return totals[..., 0]


def _floor_power_of_two(number):
    return 2 ** int(np.log2(min(number, 512)))


@np.errstate(all="ignore")
def mean(rows):
    """``mean`` from torch 2.10 on, for fp32 ``[rows, width]`` with a width divisible by 4."""
    count, width = rows.shape
    vector = 4 if width >= 128 else 1
    x_limit, y_limit = _floor_power_of_two(width // vector), _floor_power_of_two(count)
    block_y = min(y_limit, 512 // min(x_limit, LANES))
    block_x = min(x_limit, 512 // block_y)
    if -(-width // block_x) < min(16 * block_y, 256):
        block_y = 1  # each row of the block has a row of its own
    threads = block_x * block_y
    padded = np.pad(rows, [(0, 0), (0, -width % (4 * threads))])
    totals = np.zeros((count, threads, 4), F32)  # four accumulators to a thread
    for values in np.split(padded, padded.shape[1] // (4 * threads), axis=1):
        in_turn = values.reshape(count, 4, threads).swapaxes(1, 2)
        totals += values.reshape(totals.shape) if vector == 4 else in_turn
    totals = totals[..., 0] + totals[..., 1] + totals[..., 2] + totals[..., 3]
    sums = _halved(_halved(totals.reshape(count, block_y, block_x)))
    return sums * (F32(count) / F32(count * width))


@np.errstate(all="ignore")
def matrix_units(a, b, total):
    """``total + a @ b``, rounded to fp32 every 16 products. Real units round in their own way."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    for start in range(0, len(b), 16):
        total = (total + a[:, start : start + 16] @ b[start : start + 16]).astype(F32)
    return total
