"""CUDA: ``layer_norm_kernel.cu`` and ``Reduce.cuh``. On a GPU, tests hold this to real eager."""

import functools
from dataclasses import dataclass

import numpy as np

from tests.support.eager import arithmetic as do
from tests.support.eager.arithmetic import F32, floor_power_of_two, fma
from tests.support.eager.rocm import Rocm

THREADS, LANES, MEAN_THREADS = 128, 32, 512


@dataclass(frozen=True)
class Cuda:
    version: tuple[int, int] = (2, 14)

    def mean_and_variance(self, rows):
        merge = functools.partial(do.merge, reciprocal=np.reciprocal)
        mean, m2, _ = do.lanes_then_waves(do.welford(rows, THREADS, np.reciprocal), LANES, merge)
        return mean, m2 / F32(rows.shape[1])

    def group_moments(self, rows):
        return do.group_moments(rows, LANES)

    def mean_of_squares(self, rows):
        if self.version < (2, 9):
            return self.mean(rows * rows)
        return do.lanes_then_waves(do.squares(rows, THREADS), LANES) / F32(rows.shape[1])

    def mean(self, rows):
        return self.reduce(rows) * do.factor(rows)

    def reduce(self, rows, vector=4, how=do.SUM):
        if self.version < (2, 10):  # the header's branches for ROCm changed nothing here
            return Rocm(LANES, version=(2, 8)).reduce(rows, vector, how)
        count, width = rows.shape
        vector *= width >= 128
        x_limit = min(MEAN_THREADS, floor_power_of_two(width // (vector or 1)))
        block_y = min(floor_power_of_two(count), MEAN_THREADS // min(x_limit, LANES))
        block_x = min(x_limit, MEAN_THREADS // block_y)
        if -(-width // block_x) < min(16 * block_y, 256):
            block_y = 1  # each row of the block has a row of its own
        totals = do.accumulated(rows, block_x * block_y, vector, how)
        return do.lanes_then_waves(totals, block_x, how.join)

    def reduce_across(self, rows, together, how=do.SUM):
        return do.side_by_side(rows, together, how, LANES)


class Backwards(Cuda):
    """An order that no kernel can follow."""

    def mean_and_variance(self, rows):
        return super().mean_and_variance(rows[:, ::-1])


@np.errstate(all="ignore")
def complex_product(a, b):
    return fma(a.real, b.real, -(a.imag * b.imag)), fma(a.real, b.imag, a.imag * b.real)


@np.errstate(all="ignore")
def matrix_units(a, b, total):
    """``total + a @ b``, rounded to fp32 every 16 products. Real units round in their own way."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    for start in range(0, len(b), 16):
        total = (total + a[:, start : start + 16] @ b[start : start + 16]).astype(F32)
    return total
