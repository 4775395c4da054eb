"""Patterns over FX nodes that read like the expressions that they match."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from portable_fusions.compat import traced_value

# The ways to read a node as one kind of step: none, or the step's arguments in each valid order.
Reader = Callable[[Node], Sequence[tuple[Any, ...]]]


@dataclass(frozen=True)
class Match:
    """What the pattern's names stand for, and the nodes that compute and that only slice."""

    names: dict[str, Any] = field(default_factory=dict)
    steps: tuple[Node, ...] = ()
    views: tuple[Node, ...] = ()


class Pattern:
    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        raise NotImplementedError

    def __add__(self, other: Pattern) -> Pattern:
        return Step(read_sum, (self, other))

    def __radd__(self, constant: float) -> Pattern:
        return Step(read_sum, (Constant(constant), self))

    def __mul__(self, other: Pattern) -> Pattern:
        return Step(read_product, (self, other))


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
            yield Match({**so_far.names, self.name: value}, so_far.steps, so_far.views)


@dataclass(frozen=True)
class Step(Pattern):
    read: Reader
    parts: tuple[Pattern, ...]
    is_view: bool = False

    def match(self, value: Any, so_far: Match) -> Iterator[Match]:
        if not is_real_tensor(value):
            return
        if self.is_view:
            entered = Match(so_far.names, so_far.steps, (*so_far.views, value))
        else:
            entered = Match(so_far.names, (*so_far.steps, value), so_far.views)
        for arguments in self.read(value):
            matches = [entered]
            for part, argument in zip(self.parts, arguments, strict=True):
                matches = [found for match in matches for found in part.match(argument, match)]
            yield from matches


def is_real_tensor(value: Any) -> bool:
    traced = traced_value(value)
    return isinstance(traced, torch.Tensor) and traced.is_floating_point()


def tensor(name: str) -> Pattern:
    return Name(name, is_real_tensor)


def number(name: str) -> Pattern:
    def is_number(value: Any) -> bool:
        # Dynamo turns a float into an input of the graph once it has seen it change.
        return type(value) in (int, float) or isinstance(traced_value(value), torch.SymFloat)

    return Name(name, is_number)


def silu(x: Pattern) -> Pattern:
    return Step(read_silu, (x,))


def layer_norm(x: Pattern, eps: Pattern) -> Pattern:
    """Over the last axis, with no weight and no bias."""
    return Step(_read_layer_norm, (x, eps))


def half(x: Pattern, which: int) -> Pattern:
    """The first (0) or second (1) half of the last axis."""
    return Step(lambda node: _read_half(node, which), (x,), is_view=True)


def calls(node: Any, *targets: Any) -> bool:
    """Whether the node calls one of these functions, or a tensor method of one of these names."""
    is_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    return is_call and node.target in targets


def _commutative(*targets: Any) -> Reader:
    def read(node: Node) -> Sequence[tuple[Any, ...]]:
        # Keywords such as alpha and out change the meaning.
        if calls(node, *targets) and len(node.args) == 2 and not node.kwargs:
            return [node.args, node.args[::-1]]
        return []

    return read


read_sum = _commutative(operator.add, torch.add, "add")
read_product = _commutative(operator.mul, torch.mul, "mul")


def _arguments(node: Node, **defaults: Any) -> dict[str, Any]:
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def read_silu(node: Node) -> Sequence[tuple[Any, ...]]:
    if not calls(node, F.silu):
        return []
    given = _arguments(node, input=None, inplace=False)
    return [] if given["inplace"] else [(given["input"],)]


def _read_layer_norm(node: Node) -> Sequence[tuple[Any, ...]]:
    if not calls(node, F.layer_norm):
        return []
    given = _arguments(node, input=None, normalized_shape=None, weight=None, bias=None, eps=1e-5)
    shape = given["normalized_shape"]
    one_axis = isinstance(shape, tuple | list) and len(shape) == 1
    weightless = given["weight"] is None and given["bias"] is None
    return [(given["input"], given["eps"])] if one_axis and weightless else []


def _read_half(node: Node, which: int) -> Sequence[tuple[Any, ...]]:
    """Judge a slice or a chunk by the memory that it covers, however it was spelled."""
    if not calls(node, operator.getitem):
        return []
    source, index = node.args
    entries = index if isinstance(index, tuple) else (index,)
    if isinstance(source, Node) and calls(source, torch.chunk, "chunk", torch.split, "split"):
        source = source.args[0] if source.args else None
    elif not all(entry is Ellipsis or isinstance(entry, slice) for entry in entries):
        return []
    if not is_real_tensor(source):
        return []
    whole, part = traced_value(source), traced_value(node)
    if whole.ndim == 0 or part.ndim != whole.ndim or part.stride() != whole.stride():
        return []
    *outer, width = part.shape
    offset = whole.storage_offset() + which * width * whole.stride(-1)
    is_half = (*outer, 2 * width) == tuple(whole.shape) and part.storage_offset() == offset
    return [(source,)] if is_half else []
