"""The words that rules are written in: operands, torch's calls, casts and views."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from portable_fusions.compat import traced_value
from portable_fusions.ops import rope
from portable_fusions.rewrite import nodes
from portable_fusions.rewrite.nodes import arguments, calls, is_real_tensor, same
from portable_fusions.rewrite.patterns import Name, Pattern, Step, Typed, read_product, reader
from portable_fusions.spec import Op

Readings = Sequence[Sequence[Any]]


def tensor(name: str) -> Pattern:
    return Name(name, is_real_tensor)


def complex_tensor(name: str) -> Pattern:
    return Name(name, lambda value: getattr(traced_value(value), "dtype", None) == torch.complex64)


def number(name: str) -> Pattern:
    def is_number(value: Any) -> bool:
        # Dynamo turns a float into an input of the graph once it has seen it change.
        return type(value) in (int, float) or isinstance(traced_value(value), torch.SymFloat)

    return Name(name, is_number)


def fused(op: Op, *operands: Pattern) -> Pattern:
    """A chain that an earlier rule has replaced: its tensors, then its scalars."""

    def read(node: Any) -> Readings:
        return [(*node.args[0], *node.args[1])] if nodes.fused_op(node) is op else []

    return Step(read, operands)


def cast(x: Pattern, dtype: torch.dtype | str) -> Pattern:
    """``x.to(dtype)``, which is no call at all if x has that dtype. A name stands for its dtype."""

    def read(node: Node) -> Readings:
        is_cast = calls(node, "to") and len(node.args) == 2 and not node.kwargs
        return [node.args[:1]] if is_cast and isinstance(node.args[1], torch.dtype) else []

    return Typed(Step(read, (x,)) | x, dtype)


def widened(x: Pattern) -> Pattern:
    return cast(x, torch.float32)


def silu(x: Pattern) -> Pattern:
    def read(node: Node) -> Readings:
        match arguments(node, input=None, inplace=False) if calls(node, F.silu) else []:
            case [source, False]:
                return [(source,)]
        return []

    return Step(read, (x,))


def gelu_tanh(x: Pattern) -> Pattern:
    def read(node: Node) -> Readings:
        match arguments(node, input=None, approximate="none") if calls(node, F.gelu) else []:
            case [source, "tanh"]:
                return [(source,)]
        return []

    return Step(read, (x,))


def rsqrt(x: Pattern) -> Pattern:
    return Step(reader(1, torch.rsqrt, "rsqrt"), (x,))


def row_mean(x: Pattern) -> Pattern:
    """``x.mean(-1, keepdim=True)``"""

    def read(node: Node) -> Readings:
        is_mean = calls(node, torch.mean, "mean")
        match arguments(node, input=None, dim=None, keepdim=False) if is_mean else []:
            case [source, int(axis), True] if axis in (-1, traced_value(node).ndim - 1):
                return [(source,)]
        return []

    return Step(read, (x,))


def layer_norm(x: Pattern, eps: Pattern) -> Pattern:
    """Over the last axis, with no weight and no bias."""

    def read(node: Node) -> Readings:
        defaults = {"input": None, "normalized_shape": None, "weight": None, "bias": None}
        match arguments(node, **defaults, eps=1e-5) if calls(node, F.layer_norm) else []:
            case [source, [_], None, None, epsilon]:
                return [(source, epsilon)]
        return []

    return Step(read, (x, eps))


def rms_norm(x: Pattern, weight: Pattern, eps: Pattern) -> Pattern:
    """Over the last axis."""

    def read(node: Node) -> Readings:
        defaults = {"input": None, "normalized_shape": None, "weight": None, "eps": None}
        match arguments(node, **defaults) if calls(node, torch.rms_norm, F.rms_norm) else []:
            case [source, [_], scale, epsilon]:
                return [(source, scale, epsilon)]
        return []

    return Step(read, (x, weight, eps))


def complex_product(x: Pattern, turns: Pattern) -> Pattern:
    """Pairs of x as complex numbers, times turns. With FMAs, the order of the two matters."""
    as_complex = Step(reader(1, torch.view_as_complex), (_regrouped(x, into_pairs=True),))
    product = Step(read_product, (as_complex, turns))
    return _regrouped(Step(reader(1, torch.view_as_real), (product,)), into_pairs=False)


def stacked(even: Pattern, odd: Pattern) -> Pattern:
    """``torch.stack([even, odd], -1).flatten(-2)``"""

    def read(node: Node) -> Readings:
        match arguments(node, tensors=None, dim=0) if calls(node, torch.stack) else []:
            case [[first, second], int(axis)] if axis in (-1, traced_value(node).ndim - 1):
                return [(first, second)]
        return []

    return _regrouped(Step(read, (even, odd)), into_pairs=False)


def interleaved(like: Pattern, even: Pattern, odd: Pattern) -> Pattern:
    return Step(reader(3, rope.interleaved), (like, even, odd))


def _regrouped(x: Pattern, *, into_pairs: bool) -> Pattern:
    """The last axis split into pairs, or those joined again, however it was spelled."""

    def read(node: Node) -> Readings:
        if not calls(node, "reshape", "view", "flatten", "unflatten"):
            return []
        source = node.args[0]
        flat, paired = map(traced_value, (source, node) if into_pairs else (node, source))
        fits = flat.ndim > 0 and same(paired.shape, (*flat.shape[:-1], flat.shape[-1] // 2, 2))
        return [(source,)] if fits and flat.dtype == paired.dtype else []

    return Step(read, (x,), is_view=into_pairs)  # joined pairs can be a chain's last step


def half(x: Pattern, which: int) -> Pattern:
    """The first (0) or second (1) half of the last axis."""
    return _columns(x, step=1, start=lambda count: which * count)


def every_other(x: Pattern, which: int) -> Pattern:
    """The even (0) or odd (1) positions of the last axis."""
    return _columns(x, step=2, start=lambda count: which)


def _columns(x: Pattern, *, step: int, start: Callable[[Any], Any]) -> Pattern:
    """Half the columns of x. A view is judged by the memory that it covers, not its spelling."""

    def covers(part: torch.Tensor, whole: torch.Tensor) -> bool:
        if part.ndim == 0 or not same(whole.shape, (*part.shape[:-1], 2 * part.shape[-1])):
            return False
        *outer, stride = whole.stride()
        offset = whole.storage_offset() + start(part.shape[-1]) * stride
        strides = zip(part.shape, part.stride(), (*outer, step * stride), strict=True)
        alike = all(same([size], [1]) or same([a], [b]) for size, a, b in strides)
        return alike and same([part.storage_offset()], [offset]) and part.dtype == whole.dtype

    def read(node: Node) -> Readings:
        part = traced_value(node)
        return [(base,) for base in _bases(node) if covers(part, traced_value(base))]

    return Step(read, (x,), is_view=True)


def _bases(view: Node) -> Iterator[Node]:
    """The tensors that this one is a view of, the nearest first."""
    node: Any = view
    while calls(node, *nodes.VIEWS) and node.args:
        node = node.args[0]
        if nodes.is_alias(traced_value(node), traced_value(view)):
            yield node
