"""The orders in which eager's kernels sum a row. A registry names its vendor's; kernels obey."""

import itertools
import math
import struct
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from portable_fusions import compat
from portable_fusions.spec import Unsupported

_ENDLESS = 2**62
_CROWDED_THREADS = 128
ANY_ROWS = range(1, _ENDLESS)


def _floor_power_of_two(number: int) -> int:
    return 1 << number.bit_length() - 1


@dataclass(frozen=True)
class NormOrder:
    """Eager's LayerNorm, or its fused RMSNorm.

    ``threads`` take a row's groups of four elements in turn. Their states are then folded, upper
    half into lower: within each wave of ``lanes``, and then across the waves.
    """

    threads: int
    lanes: int
    name: str = ""  # among a vendor's candidates
    fits_width: bool = False  # no more threads than groups, in a power of two
    crowded_above: int | None = None  # about so many rows, from where a row has 128 threads at most
    hardware_reciprocal: bool = False  # of LayerNorm's counts
    rounds_squares: bool = False  # before it adds them, where the others have an FMA
    swaps_across_waves: bool = False  # which of the two means' products the FMA takes

    def threads_for(self, rows: int, width: int) -> tuple[int, range]:
        """A row's threads, and the row counts that surely get as many."""
        threads, groups = self.threads, width // 4
        if self.fits_width:
            threads = max(self.lanes, min(threads, _floor_power_of_two(groups)))
        if self.crowded_above is None or threads <= _CROWDED_THREADS or groups > self.threads:
            return threads, ANY_ROWS
        # The device does not tell the exact limit, so near it each count is verified by itself.
        few, many = range(1, self.crowded_above // 2), range(2 * self.crowded_above, _ENDLESS)
        alike = few if rows in few else many if rows in many else range(rows, rows + 1)
        return _CROWDED_THREADS if rows > self.crowded_above else threads, alike


@dataclass(frozen=True)
class GroupOrder:
    """Eager's GroupNorm. ``blocks`` has the threads that a group gets, up to each amount of work.

    They take its elements in turn, and are folded as LayerNorm's are. With ``pairs`` they take two
    at a time where they can, a wave folds neighbours, and the waves are merged one after another.
    """

    blocks: tuple[tuple[float, int], ...]
    lanes: int
    rounds_statistics: bool  # to the tensor's dtype, before it uses them
    fuses_shift: bool = False  # bias - scale * mean, where NVIDIA's compiler rounds the product
    pairs: bool = False

    def block_for(self, groups: int, length: int) -> tuple[int, int]:
        """A group's threads, and the elements that each takes at a time."""
        vector = 2 if self.pairs and groups % 2 == length % 2 == 0 else 1
        return next(threads for most, threads in self.blocks if length // vector <= most), vector


def group_orders(
    blocks: Any, lanes: int, fuses_shift: tuple[bool, ...] = (True, False), *, pairs: bool = False
) -> tuple[GroupOrder, ...]:
    """With either precision of the statistics, which stay fp32 from torch 2.13 on."""
    rounds = compat.RELEASE < (2, 13)
    variants = itertools.product((rounds, not rounds), fuses_shift)
    return tuple(GroupOrder(blocks, lanes, *each, pairs) for each in variants)


class Tree(NamedTuple):
    """One sum. ``threads`` stride over a row, ``vector`` elements at a time.

    A thread has an accumulator for each of those, or else four that take single elements in turn.
    Each ``across`` of them add upper half to lower until ``paired`` are left, and those add
    neighbours. What is left of each ``across`` is halved in turn.
    """

    threads: int
    across: int
    paired: int = 1
    vector: int = 1

    @property
    def folds(self) -> list[int]:
        """How far apart the threads are that each fold joins, from the first fold to the last."""
        halves = [self.threads >> level for level in range(1, self.threads.bit_length())]
        within = [far for far in halves if self.paired <= far < self.across]
        neighbours = [far for far in reversed(halves) if far < self.paired]
        return [*within, *neighbours, *(far for far in halves if far >= self.across)]


@dataclass(frozen=True)
class SumOrder:
    """Eager's ``sum`` and kin. A block of ``threads`` takes several rows, so fewer get more."""

    threads: int
    lanes: int
    name: str = ""
    vectors_from: int = 128  # the width
    pairs_neighbours: bool = False  # within a wave, where the others go on halving
    counts_elements: bool = False  # to shape the block, where the others count vectors
    shares_from: int = 256  # elements to a thread, from where the whole block sums one row
    shared: Literal["across first", "down first", "neighbours", "never"] = "across first"
    knows_strides: bool = True  # whether it also holds for rows that are not contiguous

    def tree(self, rows: int, width: int, vector: int) -> tuple[Tree, range]:
        """The sum of these rows, and the row counts that get the same."""
        if self.counts_elements and width < self.lanes:
            raise Unsupported(f"width {width} is below {self.lanes}")
        settled, fewest = self.threads // self.lanes, _floor_power_of_two(rows)
        alike = range(settled, _ENDLESS) if rows >= settled else range(fewest, 2 * fewest)

        vector = vector if width >= self.vectors_from else 1
        if width % vector:
            raise Unsupported(f"width {width} is not a multiple of {vector}")
        units = width if self.counts_elements else width // vector
        most_across = min(self.threads, _floor_power_of_two(units))
        down = min(fewest, self.threads // min(most_across, self.lanes))
        across = min(most_across, self.threads // down)
        paired = min(across, self.lanes) if self.pairs_neighbours else 1
        is_long = math.ceil(width / across) >= min(16 * down, self.shares_from)
        if is_long and self.shared != "never":
            threads = across * down
            across = across if self.shared == "across first" else threads
            paired = threads if self.shared == "neighbours" else paired
            return Tree(threads, across, paired, vector), alike
        if vector > 1:  # threads beyond the row only add zeros
            across = min(across, _floor_power_of_two(2 * width - 1) // vector)
        elif width == 2 * self.lanes:  # adding two elements does what the first halving would
            across = width
        return Tree(across, across, paired, vector), alike

    def tree_across(self, rows: int, width: int, together: int) -> tuple[Tree, range]:
        """The same, where rows lie side by side and a thread takes so many of them ``together``."""
        across = min(_floor_power_of_two(rows // together), self.lanes)
        fewest = across * together
        alike = range(fewest, _ENDLESS if across == self.lanes else 2 * fewest, together)
        down = min(_floor_power_of_two(width), self.threads // fewest)
        threads = down if width >= min(16 * down, self.shares_from) else 1
        if math.ceil(width / threads) >= self.shares_from:
            longest = (self.shares_from - 1) * threads
            raise Unsupported(
                f"eager may share over {longest} terms among blocks: sum fewer at once"
            )
        return Tree(threads, threads), alike


class Seen(NamedTuple):
    """Eager's ``order`` for an ``op``, as a search found it for these numbers of ``rows``."""

    op: str
    dtype: str
    width: int
    rows: range
    order: NormOrder | Tree | GroupOrder


def factor_of_mean(rows: int, width: int) -> float:
    """``mean`` multiplies by this, which is not always 1 / width."""
    return _in_fp32(_in_fp32(rows) / _in_fp32(rows * width))


def _in_fp32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])
