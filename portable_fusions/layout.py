"""Stride arithmetic: broadcasting, and overlap in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from portable_fusions.spec import Shape, Unsupported, View

WIDEST_ACCESS = 16  # bytes


def view_of(tensor: torch.Tensor) -> View:
    alignment = math.gcd(tensor.data_ptr(), WIDEST_ACCESS)
    return View(tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment)


def dense(shape: Shape, dtype: torch.dtype) -> View:
    """The view of a newly allocated contiguous tensor."""
    return View(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


def packed(shape: Shape, strides: Shape) -> Shape:
    """Strides that keep the axes in this order, and leave no gap."""
    inner_first = sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis))
    sizes = [shape[axis] for axis in inner_first]
    return tuple(math.prod(sizes[: inner_first.index(axis)]) for axis in range(len(shape)))


def inverse(size: int) -> int:
    """For any ``index`` and ``size`` below 2**31, ``index // size == index * inverse >> 62``."""
    return -(-(2**62) // size)


def broadcast(*shapes: Shape) -> Shape:
    """``torch.broadcast_shapes``, without the half second that its first call spends on imports."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise Unsupported("the shapes do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(reversed(result))


def is_row_major(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """Whether the axes lie in memory in their own order.

    Eager lays a pointwise result out like its operands, so it is contiguous if they all pass this.
    Axes of size one count too: they can move a stride, and with it a later choice of matmul.
    """
    axes = [(stride, size) for stride, size in zip(strides, shape, strict=True) if stride != 0]
    return all(outer >= inner for outer, inner in itertools.pairwise(axes))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    reach = sum(stride * (size - 1) for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False only if every element certainly has an address of its own."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share a byte. Interleaved column slices of one buffer do not."""
    try:
        first, second = a.untyped_storage(), b.untyped_storage()
        if first.device != second.device or first.device.type == "meta":
            return False
        start, other_start = first.data_ptr(), second.data_ptr()
    except (AttributeError, RuntimeError):  # a number, or a tensor with no memory of its own
        return False
    if not start or not -second.nbytes() < other_start - start < first.nbytes():
        return False
    if a.numel() == 0 or b.numel() == 0:
        return False
    # Walk forward from a's first byte and backward from b's last: they overlap if the walks meet.
    a_steps, b_steps = _byte_steps(a), _byte_steps(b)
    distance = b.data_ptr() + sum(step * most for step, most in b_steps) - a.data_ptr()
    steps: dict[int, int] = {}
    for step, most in a_steps + b_steps:
        steps[step] = steps.get(step, 0) + most
    return _reachable(distance, sorted(steps.items(), reverse=True))


def _byte_steps(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Each distance in bytes by which one can move inside the tensor, and how many times."""
    itemsize = tensor.element_size()
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    return [(1, itemsize - 1)] + [(step * itemsize, size - 1) for step, size in axes if step]


def _reachable(distance: int, steps: list[tuple[int, int]]) -> bool:
    if not steps:
        return distance == 0
    (step, most), *shorter = steps
    reach = sum(length * times for length, times in shorter)
    counts = range(max(0, -((reach - distance) // step)), min(most, distance // step) + 1)
    return any(_reachable(distance - count * step, shorter) for count in counts)


def empty_as(tensor: torch.Tensor, lead: int = 0) -> torch.Tensor:
    """With its strides and its alignment, and ``lead`` more bytes into its storage."""
    skip = (lead + tensor.data_ptr() % WIDEST_ACCESS) // tensor.element_size()
    memory = tensor.new_empty(skip + extent(tensor.shape, tensor.stride()))
    return memory.as_strided(tensor.shape, tensor.stride(), skip)
