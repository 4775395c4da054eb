"""What eager does for one call: its ATen ops, and where each tensor lies in which buffer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.spec import Shape


@dataclass(frozen=True)
class Ref:
    """A tensor without its data. ``offset`` counts its own elements from its buffer's start."""

    buffer: int
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.lies_as(layout.dense(self.shape, self.dtype).strides)

    def lies_as(self, strides: Shape) -> bool:
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or own == other for size, own, other in axes)

    def expanded(self, shape: Shape) -> Ref:
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def narrowed(self, axis: int, start: int, length: int) -> Ref:
        shape = *self.shape[:axis], length, *self.shape[axis + 1 :]
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def selected(self, axis: int, index: int) -> Ref:
        shape, strides = ((*x[:axis], *x[axis + 1 :]) for x in (self.shape, self.strides))
        return Ref(
            self.buffer, shape, strides, self.offset + index * self.strides[axis], self.dtype
        )

    def part(self, which: int) -> Ref:
        """The real (0) or imaginary (1) parts of a complex tensor."""
        strides, dtype = tuple(2 * stride for stride in self.strides), self.dtype.to_real()
        return Ref(self.buffer, self.shape, strides, 2 * self.offset + which, dtype)


class Buffer(NamedTuple):
    """Memory, as the tensor that it came with. ``alignment`` is its start's, in bytes, up to 16."""

    whole: Ref
    alignment: int = 16
    is_elsewhere: bool = False  # on another device


def mapped(value: Any, function: Callable[[Any], Any], kind: type = Ref) -> Any:
    """An op's argument, with the function applied to each tensor in it."""
    if isinstance(value, tuple | list):
        return [mapped(each, function, kind) for each in value]
    return function(value) if isinstance(value, kind) else value


def refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from refs_in(each)


@dataclass(frozen=True, eq=False)
class Step:
    """One ATen op that is no view. ``arguments`` has those ``given``, and the other defaults.

    ``made`` has each of its results that is new memory, or else None. It changes ``written``.
    """

    op: Any
    name: str  # without the underscore of an in-place form
    arguments: Mapping[str, Any]
    given: tuple[str, ...]
    made: tuple[Ref | None, ...]
    written: tuple[Ref, ...]
    refusal: str = ""  # why it stays eager's, if that is known before it is lowered

    @property
    def result(self) -> Ref:
        return next(refs_in([self.written, self.made]))

    @functools.cached_property
    def operands(self) -> tuple[Ref, ...]:
        return tuple(refs_in([*self.arguments.values()]))


class Result(NamedTuple):
    """A tensor that a program returns. ``is_whole`` if it is its buffer's own, and not a view."""

    ref: Ref
    is_whole: bool


@dataclass(frozen=True)
class Program:
    """The first ``inputs`` buffers are the call's tensors. ``results`` may hold constants too."""

    buffers: tuple[Buffer, ...]
    inputs: int
    steps: tuple[Step, ...]
    results: tuple[Any, ...]
    returns_tuple: bool

    def alignment(self, buffer: int, offset: int, dtype: torch.dtype) -> int:
        return math.gcd(self.buffers[buffer].alignment, offset * dtype.itemsize)

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        """For each buffer, the last step that reads it. Inputs and results outlive them all."""
        last = {ref.buffer: i for i, step in enumerate(self.steps) for ref in step.operands}
        returned = [each.ref.buffer for each in self.results if isinstance(each, Result)]
        return last | dict.fromkeys([*range(self.inputs), *returned], len(self.steps))

    @functools.cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {buffer.whole.dtype for buffer in self.buffers}

    @property
    def written_inputs(self) -> list[int]:
        written = {ref.buffer for step in self.steps for ref in step.written}
        return sorted(written.intersection(range(self.inputs)))
