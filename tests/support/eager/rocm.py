"""ROCm: ``layer_norm_kernel.cu``, ``thread_constants.h``, and ``Reduce.cuh`` of torch 2.8 to 2.14.

The source leaves FMAs to the compiler. They stand where clang 19, 20 and 22 put them in a HIP
kernel of the same structure. This model has never been held against a GPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.eager import arithmetic as do
from tests.support.eager.arithmetic import F32, floor_power_of_two, fma

NORM_THREADS, MEAN_THREADS = 256, 512


@dataclass(frozen=True)
class Rocm:
    lanes: int  # 64 or 32
    reciprocal: Callable = np.reciprocal  # of LayerNorm's counts; the last division is IEEE
    version: tuple[int, int] = (2, 14)
    compute_units: int = 304
    # For 64 lanes clang often packs a norm's squares in pairs, which rounds them before the sum.
    fused_squares: bool = True

    def _add_product(self, a, b, total):
        return fma(a, b, total) if self.fused_squares else total + a * b

    def mean_and_variance(self, rows):
        state = do.welford(rows, NORM_THREADS, self.reciprocal, self._add_product)
        merge = functools.partial(do.merge, reciprocal=self.reciprocal)
        across_waves = functools.partial(merge, swapped=True)
        mean, m2, _ = do.lanes_then_waves(state, self.lanes, merge, across_waves)
        return mean, m2 / F32(rows.shape[1])

    def group_moments(self, rows):
        return do.group_moments(rows, self.lanes)

    def mean_of_squares(self, rows):
        if self.version < (2, 9):
            return self.mean(rows * rows)
        totals = do.squares(rows, NORM_THREADS, self._add_product)
        return do.lanes_then_waves(totals, self.lanes) / F32(rows.shape[1])

    def mean(self, rows):
        return self.reduce(rows) * do.factor(rows)

    def reduce(self, rows, vector=4, how=do.SUM):
        count, width = rows.shape
        vectorized = vector > 0 and width >= (128 if self.version >= (2, 9) else 129)
        x_limit = min(MEAN_THREADS, floor_power_of_two(width // vector if vectorized else width))
        block_y = min(floor_power_of_two(count), MEAN_THREADS // min(x_limit, self.lanes))
        block_x = min(x_limit, MEAN_THREADS // block_y)
        never_shares = self.version <= (2, 10) and self.compute_units < 100
        if never_shares or -(-width // block_x) < min(16 * block_y, 256):
            block_y = 1  # each row of the block has a row of its own
        block = do.accumulated(rows, block_x * block_y, vector * vectorized, how)
        block = block.reshape(count, block_y, block_x)
        if self.version < (2, 10):  # the height folds first
            block = do.halves(block.swapaxes(1, 2), how.join).swapaxes(1, 2)
        heights = do.neighbours(do.halves(block, how.join, until=self.lanes), how.join)
        return do.halves(heights, how.join)[:, 0]

    def reduce_across(self, rows, together, how=do.SUM):
        return do.side_by_side(rows, together, how, self.lanes)
