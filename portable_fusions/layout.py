"""Stride arithmetic: broadcasting, the rows that kernels address, and overlap in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions.spec import Shape, Unsupported, View

WIDEST_ACCESS = 16  # bytes
NOT_DENSE = "rows are not dense: make the last axis contiguous"


def view_of(tensor: torch.Tensor) -> View:
    alignment = math.gcd(tensor.data_ptr(), WIDEST_ACCESS)
    return View(tuple(tensor.shape), tensor.stride(), tensor.dtype, alignment)


def dense(shape: Shape, dtype: torch.dtype) -> View:
    """The view of a newly allocated contiguous tensor."""
    return View(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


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


@dataclass(frozen=True)
class Rows:
    """Tensors seen as ``[*outer, width]`` with dense rows.

    ``vector`` is the most elements that one aligned access can move in all of them. ``strides``
    holds each tensor's outer strides in turn, counted in vectors.
    """

    outer: Shape
    width: int
    vector: int
    strides: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.outer)


def as_rows(out: View, inputs: Sequence[View], depth: int = 2) -> Rows:
    """Reduce the outer axes to ``depth``, merging neighbours only where every tensor allows it."""
    views = (out, *inputs)
    *outer, width = out.shape
    for view in views:
        if width > 1 and (not view.shape or view.shape[-1] < width):
            raise Unsupported("an operand is broadcast along the last axis")
        if view.shape and view.shape[-1] > 1 and view.strides[-1] != 1:
            raise Unsupported(NOT_DENSE)
        if view.alignment < view.dtype.itemsize:
            raise Unsupported("a tensor is not aligned to its own dtype")

    axes: list[tuple[int, list[int]]] = []  # innermost first: a size, and each tensor's stride
    for axis, size in enumerate(reversed(outer), start=2):
        if size == 1:
            continue
        steps = [v.strides[-axis] if v.shape[-axis : -axis + 1] == (size,) else 0 for v in views]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1]]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        else:
            axes.append((size, steps))
    if len(axes) > depth:
        raise Unsupported(f"more than {depth} outer axes are strided or broadcast independently")
    padded = [(1, [0] * len(views))] * (depth - len(axes)) + axes[::-1]

    strides = [steps[position] for position in range(len(views)) for _, steps in padded]
    # A wider dtype than the result's takes several accesses to a vector, each of the widest kind.
    limits = [v.alignment // v.dtype.itemsize for v in views if v.alignment < WIDEST_ACCESS]
    vector = math.gcd(WIDEST_ACCESS // out.dtype.itemsize, *limits, width, *strides)
    sizes = tuple(size for size, _ in padded)
    return Rows(sizes, width, vector, tuple(step // vector for step in strides))


def may_overlap_itself(view: View) -> bool:
    """False only if every element certainly has an address of its own."""
    extent = 1
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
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
