"""Each order that the kernels can follow, likeliest first, and what it makes of some rows.

The rows are fp32 on the CPU. The arithmetic here mirrors that of ``kernels``, step for step.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from portable_fusions.kernels.orders import GroupOrder, NormOrder, Tree

Reciprocal = Callable[[Tensor], Tensor]
Join = Callable[[Tensor, Tensor], Tensor]

_THREADS = 128, 512, 256, 32, 64, 1024, 16, 8, 4, 2, 1
_LANES = 32, 64, 16, 8
_MOST_STEPS, _MOST_WAVES = 1024, 128
_EITHER = False, True


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b + c).float()


def _add_product(a: Tensor, b: Tensor, total: Tensor, *, is_rounded: bool) -> Tensor:
    return total + a * b if is_rounded else _fma(a, b, total)


def _mean(total: Tensor, rows: Tensor) -> Tensor:
    return total / torch.full_like(total, rows.shape[1])  # torch may invert a plain number first


def _folded(values: Tensor, folds: list[int], join: Join = torch.add) -> Tensor:
    """Along the last axis. Each fold joins the threads that are so far apart."""
    ahead = [*folds]
    while ahead:
        far = ahead.pop(0)
        values = join(*values.unflatten(-1, (-1, 2, far)).unbind(-2)).flatten(-2)
        ahead = [each // 2 if each > far else each for each in ahead]
    return values[..., 0]


def _halved(values: Tensor, join: Join) -> Tensor:
    return _folded(values, _powers(values.shape[-1] // 2)[::-1], join)


def _steps(rows: Tensor, threads: int, vector: int) -> Tensor:
    """``[step, row, thread, slot]``, with zeros past the end."""
    padded = F.pad(rows, (0, -rows.shape[1] % (threads * vector)))
    return padded.view(len(rows), -1, threads, vector).movedim(1, 0)


def _turns(rows: Tensor, threads: int, vector: int) -> Iterator[Tensor]:
    """``[row, busy thread]``, for threads that take ``vector`` elements one after another."""
    for start, slot in itertools.product(range(0, rows.shape[1], threads * vector), range(vector)):
        yield rows[:, start + slot : start + threads * vector : vector]


def _powers(most: int) -> list[int]:
    return [1 << level for level in range(most.bit_length())]


def _blocks() -> Iterator[tuple[int, int]]:
    """A norm's threads, and the lanes of their waves."""
    pairs = itertools.product(_THREADS, _LANES)
    return ((threads, lanes) for threads, lanes in pairs if 1 <= threads / lanes <= _MOST_WAVES)


def trees(width: int) -> Iterator[Tree]:
    padded = max(4, 1 << (width - 1).bit_length())
    for vector, threads in itertools.product((4, 8, 1), _THREADS):
        if width % vector == 0 and width / _MOST_STEPS <= threads * vector <= padded:
            for across in (n for n in _powers(threads)[::-1] if threads <= _MOST_WAVES * n):
                yield from (Tree(threads, across, paired, vector) for paired in _powers(across))


def rms_norms() -> Iterator[NormOrder]:
    for is_rounded, block in itertools.product(_EITHER, _blocks()):
        yield NormOrder(*block, rounds_squares=is_rounded)


def layer_norms() -> Iterator[NormOrder]:
    for is_hardware, order, swaps in itertools.product(_EITHER, rms_norms(), _EITHER):
        yield dataclasses.replace(order, hardware_reciprocal=is_hardware, swaps_across_waves=swaps)


def group_norms(longest: int) -> Iterator[GroupOrder]:
    """What becomes of the statistics is not settled here."""
    for pairs, (threads, lanes) in itertools.product(_EITHER, _blocks()):
        yield GroupOrder(((longest, threads),), lanes, rounds_statistics=False, pairs=pairs)


def sums(rows: Tensor, *, of_squares: bool) -> Callable[[Tree], Tensor]:
    @functools.cache
    def of_threads(threads: int, vector: int) -> Tensor:
        steps = _steps(rows, threads, vector) if vector > 1 else _steps(rows, 4, threads).mT
        totals = torch.zeros_like(steps[0])
        for x in steps:
            totals = _fma(x, x, totals) if of_squares else totals + x
        return functools.reduce(torch.add, totals.unbind(-1))

    return lambda tree: _folded(of_threads(tree.threads, tree.vector), tree.folds)


def mean_squares(rows: Tensor) -> Callable[[NormOrder], Tensor]:
    @functools.cache
    def of_threads(threads: int, is_rounded: bool) -> Tensor:
        totals = rows.new_zeros(len(rows), threads)
        for x in (each for step in _steps(rows, threads, 4) for each in step.unbind(-1)):
            totals = _add_product(x, x, totals, is_rounded=is_rounded)
        return totals

    def of_rows(order: NormOrder) -> Tensor:
        totals = of_threads(order.threads, order.rounds_squares)
        return _mean(_folded(totals, Tree(order.threads, order.lanes).folds), rows)

    return of_rows


def moments(rows: Tensor, *, hardware: Reciprocal) -> Callable[[NormOrder], Tensor]:
    """LayerNorm's mean and variance."""

    @functools.cache
    def of_threads(threads: int, inverse: Reciprocal, is_rounded: bool) -> Tensor:
        state = rows.new_zeros(3, len(rows), threads)
        for x in _turns(rows, threads, 4):
            mean, m2, count = state[:, :, : x.shape[1]]
            delta = x - mean
            mean.copy_(_fma(delta, inverse(count.add_(1)), mean))
            m2.copy_(_add_product(delta, x - mean, m2, is_rounded=is_rounded))
        return state

    def of_rows(order: NormOrder) -> Tensor:
        inverse = hardware if order.hardware_reciprocal else torch.reciprocal
        waves = of_threads(order.threads, inverse, order.rounds_squares)
        merged = functools.partial(_merged, inverse)
        firsts = _halved(waves.unflatten(-1, (-1, order.lanes)), functools.partial(merged, False))
        mean, m2, _ = _halved(firsts, functools.partial(merged, order.swaps_across_waves))
        return torch.stack([mean, _mean(m2, rows)])

    return of_rows


def _merged(inverse: Reciprocal, swaps: bool, lower: Tensor, upper: Tensor) -> Tensor:
    (mean_b, m2_b, count_b), (mean_a, m2_a, count_a) = lower, upper
    count, delta = count_a + count_b, mean_b - mean_a
    share_a, share_b = (each * inverse(count.clamp(min=1)) for each in (count_a, count_b))
    fused, rounded = ((mean_a, share_a), (mean_b, share_b))[:: -1 if swaps else 1]
    mean = _fma(*fused, rounded[0] * rounded[1])
    return torch.stack([mean, _fma(share_b, delta * delta * count_a, m2_a + m2_b), count])


def group_moments(rows: Tensor) -> Callable[[GroupOrder], Tensor]:
    """GroupNorm's mean and variance."""

    @functools.cache
    def of_threads(threads: int, vector: int) -> Tensor:
        state = rows.new_zeros(3, len(rows), threads)
        for x in _turns(rows, threads, vector):
            mean, m2, count = state[:, :, : x.shape[1]]
            delta = x - mean
            mean += delta / count.add_(1)
            m2.copy_(_fma(delta, x - mean, m2))
        return state

    def of_rows(order: GroupOrder) -> Tensor:
        waves = of_threads(*order.block_for(*rows.shape)).unflatten(-1, (-1, order.lanes))
        if order.pairs:
            firsts = _folded(waves, _powers(order.lanes // 2), _combined)
            mean, m2, count = functools.reduce(_combined, firsts.unbind(-1))
        else:
            mean, m2, count = _halved(_halved(waves, _combined), _combined)
        return torch.stack([mean, m2 / count])

    return of_rows


def _combined(a: Tensor, b: Tensor) -> Tensor:
    delta, count = b[0] - a[0], a[2] + b[2]
    share = b[2] / count
    both = _fma(delta, share, a[0]), _fma(delta * delta * a[2], share, a[1] + b[1]), count
    return torch.where(b[2] == 0, a, torch.stack(both))
