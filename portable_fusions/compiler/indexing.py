"""Where a strided walk through memory meets a strided view.

A walk has axes of given sizes. If it does not lie wholly inside or outside the view, or would wrap
around one of its axes, the answer is how to divide the walk so that each part does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from portable_fusions import layout
from portable_fusions.compiler.program import Ref
from portable_fusions.spec import Shape


class Affine(NamedTuple):
    """A number at each point of a walk: ``offset``, and ``strides`` more for each step taken."""

    offset: int
    strides: Shape

    def most(self, sizes: Shape) -> int:
        return self.offset + layout.extent(sizes, self.strides) - 1

    def factored(self, axis: int, inner: int) -> Affine:
        strides = self.strides
        return Affine(self.offset, (*strides[:axis], strides[axis] * inner, *strides[axis:]))

    def sliced(self, axis: int, start: int, length: int) -> Affine:
        stride = self.strides[axis]
        strides = *self.strides[:axis], stride * (length > 1), *self.strides[axis + 1 :]
        return Affine(self.offset + start * stride, strides)


class Factor(Exception):
    """The axis must become two, the second of ``inner`` steps."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class Cut(Exception):
    """The steps of the axis before ``at`` must be walked apart from the rest."""

    def __init__(self, axis: int, at: int) -> None:
        self.axis, self.at = axis, at


class Irregular(Exception):
    """No division of the walk would do."""


def address(view: Ref, position: Sequence[Affine], axes: int) -> Affine:
    """Where the view's element at this position lies in its buffer."""
    offset, strides = view.offset, [0] * axes
    for stride, along in zip(view.strides, position, strict=True):
        if stride:
            offset += stride * along.offset
            strides = [a + stride * b for a, b in zip(strides, along.strides, strict=True)]
    return Affine(offset, tuple(strides))


def coalesced(target: Ref, others: Sequence[Ref]) -> list[Ref]:
    """Views of one shape, in the order of the target's memory and with as few axes as all allow."""
    views = target, *others
    axes: list[tuple[int, list[int]]] = []  # innermost first: a size, and each view's stride
    for axis in sorted(range(len(target.shape)), key=target.strides.__getitem__):
        size, strides = target.shape[axis], [view.strides[axis] for view in views]
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1]]:
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, strides))
    shape = tuple(size for size, _ in reversed(axes))
    return [
        Ref(view.buffer, shape, tuple(s[i] for _, s in reversed(axes)), view.offset, view.dtype)
        for i, view in enumerate(views)
    ]


def position_in(view: Ref, place: Affine, sizes: Shape) -> list[Affine] | None:
    """The position in a coalesced view of each address of the walk, or None if none is in it."""
    place = Affine(place.offset - view.offset, place.strides)
    if place.most(sizes) < 0 or place.offset >= layout.extent(view.shape, view.strides):
        return None
    # An address is read as a number with a digit for each axis, and a last one for any gap.
    units, lengths = [*view.strides, 1], [*view.shape, 1]
    digits = []
    for unit in units:
        digits.append(Affine(place.offset // unit, tuple(each // unit for each in place.strides)))
        place = Affine(place.offset % unit, tuple(each % unit for each in place.strides))
    for level in reversed(range(1, len(units))):
        radix, rest = divmod(units[level - 1], units[level])
        if rest:
            raise Irregular
        if digits[level].most(sizes) >= radix:
            raise _at_wrap(digits[level], sizes, radix)
        if digits[level].offset >= lengths[level]:
            return None
    for digit, length in zip(digits, lengths, strict=True):
        if digit.offset < 0 or digit.most(sizes) >= length:
            raise _at_edge(digit, sizes, 0 if digit.offset < 0 else length)
    return digits[:-1]


def _longest_stride(digit: Affine) -> tuple[int, int]:
    stride = max(digit.strides)
    return digit.strides.index(stride), stride


def _at_wrap(digit: Affine, sizes: Shape, radix: int) -> Exception:
    axis, stride = _longest_stride(digit)
    if stride * sizes[axis] <= radix:
        return _at_edge(digit, sizes, radix)
    if radix % stride == 0 and sizes[axis] % (radix // stride) == 0:
        return Factor(axis, radix // stride)
    return Irregular()


def _at_edge(digit: Affine, sizes: Shape, edge: int) -> Cut:
    """Before the first step that reaches the edge."""
    axis, stride = _longest_stride(digit)
    most_at_first_step = digit.most(sizes) - stride * (sizes[axis] - 1)
    return Cut(axis, max(1, -((most_at_first_step - edge) // stride)))
