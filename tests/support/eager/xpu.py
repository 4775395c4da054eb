"""XPU: torch-xpu-ops' ``LayerNormKernels.cpp`` and ``Reduce.h``, for torch 2.8 to 2.14.

The source leaves FMAs to the compiler, and they are assumed to stand where CUDA's do. So are
sub-groups of 32, which ``mean`` does not ask for. This model has never been held against a GPU.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.eager import arithmetic as do
from tests.support.eager.arithmetic import F32, floor_power_of_two


@dataclass(frozen=True)
class Xpu:
    reciprocal: Callable = np.reciprocal  # sycl::native::recip, which torch uses from 2.12
    version: tuple[int, int] = (2, 14)
    max_work_group: int = 1024
    hardware_threads: int = 4096  # execution units times the threads of each
    lanes: int = 32

    def _norm_items(self, count, width):
        vectors = width // 4
        items = min(max(floor_power_of_two(vectors), self.lanes), self.max_work_group)
        crowded = self.version >= (2, 14) and 8 * count > self.hardware_threads
        return min(items, 4 * self.lanes) if crowded and vectors <= self.max_work_group else items

    def mean_and_variance(self, rows):
        reciprocal = self.reciprocal if self.version >= (2, 12) else np.reciprocal
        state = do.welford(rows, self._norm_items(*rows.shape), reciprocal)
        merge = functools.partial(do.merge, reciprocal=reciprocal)
        mean, m2, _ = do.lanes_then_waves(state, self.lanes, merge)
        return mean, m2 / F32(rows.shape[1])

    def group_moments(self, rows):
        vector = 1 if len(rows) % 2 or rows.shape[1] % 2 else 2
        sizes = [each for each in (32, 64, 128, 256) if rows.shape[1] // vector <= each]
        state = do.group_threads(rows, (*sizes, self.max_work_group)[0], vector)
        waves = do.neighbours(state.reshape(3, len(rows), -1, self.lanes), do.combine)
        return functools.reduce(do.combine, np.moveaxis(waves, -1, 0))

    def mean_of_squares(self, rows):
        if self.version < (2, 12):
            return self.mean(rows * rows)
        totals = do.squares(rows, self._norm_items(*rows.shape))
        return do.lanes_then_waves(totals, self.lanes) / F32(rows.shape[1])

    def mean(self, rows):
        return self.reduce(rows) * do.factor(rows)

    def reduce(self, rows, vector=4, how=do.SUM):
        (count, width), limit = rows.shape, self.max_work_group
        height = min(floor_power_of_two(count), limit // min(floor_power_of_two(width), self.lanes))
        items = min(floor_power_of_two(width), limit // height)
        if items * height < self.lanes:
            items = self.lanes
        shared = -(-width // items) >= min(16 * height, 512)  # the whole group sums one row
        totals = do.accumulated(
            rows, items * height if shared else items, vector * (width > 128), how
        )
        return do.neighbours(
            totals if shared else do.halves(totals, how.join, self.lanes), how.join
        )
