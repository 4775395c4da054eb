"""What the models share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

F32 = np.float32


def fma(a, b, c):
    return (np.asarray(a, np.float64) * b + c).astype(F32)


def floor_power_of_two(number):
    return 1 << (int(number).bit_length() - 1)


def turns(rows, threads):
    """``[rows, busy threads]`` for each step of threads that take turns at four elements."""
    for start in range(0, rows.shape[1], 4 * threads):
        for slot in range(4):
            yield rows[:, start + slot : start + 4 * threads : 4]


def halves(values, join=np.add, until=1):
    """Fold the upper half of the last axis into the lower, down to ``until`` entries."""
    while values.shape[-1] > until:
        values = join(*np.split(values, 2, axis=-1))
    return values


def neighbours(values, join=np.add):
    """Sum the last axis as shuffles by 1, 2, 4 and so on do."""
    while values.shape[-1] > 1:
        values = join(values[..., ::2], values[..., 1::2])
    return values[..., 0]


def lanes_then_waves(values, lanes, join=np.add, join_waves=None):
    waves = halves(values.reshape(*values.shape[:-1], -1, lanes), join)[..., 0]
    return halves(waves, join_waves or join)[..., 0]


def welford(rows, threads, reciprocal, add_product=fma):
    """Each thread's mean, sum of squared deviations and count."""
    state = np.zeros((3, len(rows), threads), F32)
    for value in turns(rows, threads):
        mean, m2, count = state[:, :, : value.shape[1]]
        delta = value - mean
        count += 1
        mean[...] = fma(delta, reciprocal(count), mean)
        m2[...] = add_product(delta, value - mean, m2)
    return state


def merge(lower, upper, reciprocal, swapped=False):
    """Two of those states as one. ``swapped`` fuses the other product of the mean."""
    (mean_b, m2_b, count_b), (mean_a, m2_a, count_a) = lower, upper
    count = count_a + count_b
    inverse = reciprocal(np.maximum(count, F32(1)))  # two empty states hold only zeros
    share_a, share_b, delta = count_a * inverse, count_b * inverse, mean_b - mean_a
    if swapped:
        mean = fma(share_b, mean_b, share_a * mean_a)
    else:
        mean = fma(share_a, mean_a, share_b * mean_b)
    return np.stack([mean, fma(delta * delta * count_a, share_b, m2_a + m2_b), count])


def group_threads(rows, threads, vector=1):
    """The same for GroupNorm, whose threads divide."""
    state = np.zeros((3, len(rows), threads), F32)
    for start in range(0, rows.shape[1], vector * threads):
        for slot in range(vector):
            value = rows[:, start + slot : start + vector * threads : vector]
            mean, m2, count = state[:, :, : value.shape[1]]
            delta = value - mean
            count += 1
            mean += delta / count
            m2[...] = fma(delta, value - mean, m2)
    return state


def combine(a, b):
    """Two of those states as one."""
    (mean_a, m2_a, count_a), (mean_b, m2_b, count_b) = a, b
    delta, count = mean_b - mean_a, count_a + count_b
    share = count_b / count
    both = [fma(delta, share, mean_a), fma(delta * delta * count_a, share, m2_a + m2_b), count]
    return np.where(count_a == 0, b, np.where(count_b == 0, a, np.stack(both)))


def group_moments(rows, lanes):
    threads = lanes if rows.shape[1] < 512 else 512
    return lanes_then_waves(group_threads(rows, threads), lanes, combine)


def squares(rows, threads, add_product=fma):
    """Each thread's sum of squares."""
    totals = np.zeros((len(rows), threads), F32)
    for value in turns(rows, threads):
        busy = totals[:, : value.shape[1]]
        busy[...] = add_product(value, value, busy)
    return totals


class Reducer(NamedTuple):
    """How an accumulator starts, takes in an element, and takes in another accumulator."""

    start: float
    push: Callable
    join: Callable


def _first_greatest(a, b):
    return np.where(np.isnan(b) | (a < b), b, a)


SUM = Reducer(0.0, np.add, np.add)
SQUARES = Reducer(0.0, lambda total, x: fma(x, x, total), np.add)
MAXIMUM = Reducer(-np.inf, _first_greatest, _first_greatest)


def accumulated(rows, threads, vector, how):
    """Each thread's result. Its accumulators take a slot of each vector, or elements in turn."""
    slots = vector or 4
    steps = np.pad(
        rows, [(0, 0), (0, -rows.shape[1] % (slots * threads))], constant_values=how.start
    )
    totals = np.full((len(rows), slots * threads), how.start, F32)
    for values in steps.reshape(len(rows), -1, slots * threads).swapaxes(0, 1):
        totals = how.push(totals, values)
    if vector:
        return functools.reduce(
            how.join, totals.reshape(len(rows), threads, slots).transpose(2, 0, 1)
        )
    return functools.reduce(how.join, totals.reshape(len(rows), slots, threads).swapaxes(0, 1))


def side_by_side(rows, together, how, lanes, block=512):
    """A block's width goes to different rows, and its height to one row if that is long."""
    count, width = rows.shape
    block_x = min(floor_power_of_two(count // together), lanes)
    block_y = min(floor_power_of_two(width), block // together // block_x)
    threads = block_y if width >= min(16 * block_y, 256) else 1
    if -(-width // threads) >= 256:  # blocks may share a row: some other order
        threads *= 2
    return halves(accumulated(rows, threads, 0, how), how.join)[:, 0]


def factor(rows):
    """What ``mean`` multiplies a sum by."""
    return F32(len(rows)) / F32(rows.size)
