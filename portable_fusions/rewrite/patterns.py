"""Patterns over FX nodes that read like the expressions that they match."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from portable_fusions.compat import traced_value
from portable_fusions.rewrite.nodes import calls

# The ways to read a node as one kind of step: none, or the step's arguments for each reading.
Reader = Callable[[Node], Sequence[Sequence[Any]]]


@dataclass(frozen=True)
class Match:
    """What the pattern's names stand for, and the nodes that compute, the last one first.

    ``swapped`` says that some sum or product has its operands in the other order.
    """

    names: dict[str, Any] = field(default_factory=dict)
    steps: tuple[Node, ...] = ()
    swapped: bool = False


class Pattern:
    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        raise NotImplementedError

    def __add__(self, other: Pattern) -> Pattern:
        return Step(_read_sum, (self, other), commutes=True)

    def __radd__(self, constant: float) -> Pattern:
        return Constant(constant) + self

    def __sub__(self, other: Pattern) -> Pattern:
        return Step(reader(2, operator.sub, torch.sub, "sub"), (self, other))

    def __mul__(self, other: Pattern) -> Pattern:
        return Step(read_product, (self, other), commutes=True)

    def __neg__(self) -> Pattern:
        return Step(reader(1, operator.neg, torch.neg, "neg"), (self,))

    def __pow__(self, constant: float) -> Pattern:
        return Step(reader(2, operator.pow, torch.pow, "pow"), (self, Constant(constant)))

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)


@dataclass(frozen=True)
class Constant(Pattern):
    number: float

    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        if type(value) in (int, float) and value == self.number:
            yield so_far


@dataclass(frozen=True)
class Name(Pattern):
    """An operand. A name that stands twice in a pattern must be the same value both times."""

    name: str
    accepts: Callable[[Any], bool]

    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        if self.accepts(value) and so_far.names.get(self.name, value) is value:
            yield replace(so_far, names={**so_far.names, self.name: value})


@dataclass(frozen=True)
class Either(Pattern):
    first: Pattern
    second: Pattern

    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        yield from self.first.match(value, so_far)
        yield from self.second.match(value, so_far)


@dataclass(frozen=True)
class Typed(Pattern):
    """A pattern whose value has this dtype, or that of the operand with this name."""

    pattern: Pattern
    dtype: torch.dtype | str

    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        for found in self.pattern.match(value, so_far):
            dtype = self.dtype
            if isinstance(dtype, str):
                dtype = traced_value(found.names[dtype]).dtype
            if traced_value(value).dtype == dtype:
                yield found


@dataclass(frozen=True)
class Step(Pattern):
    read: Reader
    parts: tuple[Pattern, ...]
    is_view: bool = False
    commutes: bool = False

    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        if not is_inexact_tensor(value):
            return
        entered = so_far if self.is_view else replace(so_far, steps=(*so_far.steps, value))
        for arguments in self.read(value):
            yield from self._match_parts(arguments, entered)
            if self.commutes:
                yield from self._match_parts(arguments[::-1], replace(entered, swapped=True))

    def _match_parts(self, arguments: Sequence[Any], so_far: Match) -> list[Match]:
        matches = [so_far]
        for part, argument in zip(self.parts, arguments, strict=True):
            matches = [found for match in matches for found in part.match(argument, match)]
        return matches


def is_inexact_tensor(value: Any) -> bool:
    traced = traced_value(value)
    return isinstance(traced, torch.Tensor) and (traced.is_floating_point() or traced.is_complex())


def reader(count: int, *targets: Any) -> Reader:
    """Reads a call with just this many arguments. Keywords such as alpha change the meaning."""

    def read(node: Node) -> Sequence[Sequence[Any]]:
        fits = calls(node, *targets) and len(node.args) == count and not node.kwargs
        return [node.args] if fits else []

    return read


_read_sum = reader(2, operator.add, torch.add, "add")
read_product = reader(2, operator.mul, torch.mul, "mul")
