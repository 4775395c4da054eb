"""Finds the products of a few rows that one hand-written kernel can do, as in decoding."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from portable_fusions.capture import calls
from portable_fusions.capture.calls import Kind
from portable_fusions.compat import present_value, traced_value
from portable_fusions.runtime.handwritten import GATED, LINEAR_QKV, Projections
from portable_fusions.spec import HALF_DTYPES, MOST_DECODED_ROWS

_KEEPS_OPERANDS = Kind.VIEW, Kind.SIZE, Kind.COMPUTES, Kind.READS


def joined(traced: Graph) -> Graph:
    """A copy with those kernels, or the same graph."""
    if not any(map(_is_product, traced.nodes)):
        return traced
    graph = Graph()
    graph.output(graph.graph_copy(traced, {}))
    for node in [*graph.nodes]:
        if calls.name_of(node) == "mul" and len(node.args) == 2 and not node.kwargs:
            _ = _join_gated(node, *node.args) or _join_gated(node, *node.args[::-1])
    for node in [*graph.nodes]:
        products = sorted(user for user in node.users if _is_product(user) and user.args[0] is node)
        if len(products) == 3 and _is_undisturbed(products[0], products[-1]):
            call = _insert(LINEAR_QKV, products, tuple(map(traced_value, products)))
            for position, each in enumerate(products):
                with graph.inserting_before(each):
                    part = graph.call_function(operator.getitem, (call, position))
                _replace(each, part)
    return graph


def _is_product(node: Any) -> bool:
    """Of a few rows and a weight, with no bias. Only a batch is likely to shrink to that later."""
    is_linear = isinstance(node, Node) and node.target is F.linear and not node.kwargs
    if not is_linear or node.args[2:] not in ((), (None,)) or node.args[1].op != "placeholder":
        return False
    x, weight, result = map(traced_value, (*node.args[:2], node))
    if not calls.is_served([result], [x, weight]) or not x.dtype == weight.dtype == result.dtype:
        return False
    is_one_token = x.ndim > 2 and type(x.shape[-2]) is int and x.shape[-2] == 1
    rows = math.prod(map(present_value, x.shape[:-1]))
    return x.dtype in HALF_DTYPES and (rows <= MOST_DECODED_ROWS or is_one_token)


def _is_undisturbed(first: Node, last: Node) -> bool:
    while first is not last and calls.kind_of(first) in _KEEPS_OPERANDS:
        first = first.next
    return first is last


def _activation(node: Any) -> str | None:
    if not isinstance(node, Node) or len(node.args) != 1 or len(node.users) != 1:
        return None
    if node.target is F.silu and not node.kwargs.get("inplace"):
        return "silu"
    return "gelu" if node.target is F.gelu and node.kwargs == {"approximate": "tanh"} else None


def _join_gated(result: Node, activated: Any, up: Any) -> bool:
    if not (activation := _activation(activated)) or not isinstance(up, Node):
        return False
    gate = activated.args[0]
    halves = _halved(gate, up)
    products, between = ([halves.args[0]], [up, gate, halves]) if halves else ([gate, up], [])
    if not all(map(_is_product, products)) or len({each.args[0] for each in products}) > 1:
        return False
    is_private = gate is not up and all(len(each.users) == 1 for each in (gate, up, *products))
    if not is_private or not _is_undisturbed(min(products), result):
        return False
    _replace(result, _insert(GATED[activation, len(products)], products, traced_value(result)))
    for each in (activated, *between, *products):
        result.graph.erase_node(each)
    return True


def _halved(first: Node, second: Node) -> Any:
    """The call that has cut the last axis in two, if these are its parts."""
    if {first.target, second.target} != {operator.getitem}:
        return None
    whole: Any = first.args[0]
    if (first.args[1], second.args) != (0, (whole, 1)) or calls.name_of(whole) != "chunk":
        return None
    is_even = present_value(traced_value(whole.args[0]).shape[-1]) % 2 == 0
    is_halved = (*whole.args[1:], *whole.kwargs.values()) == (2, -1) and len(whole.users) == 2
    return whole if is_halved and is_even else None


def _insert(op: Projections, products: list[Node], value: Any) -> Node:
    fused, graph = op.at_another_site(), products[0].graph

    def linear_at_once(*operands: torch.Tensor) -> Any:
        return fused(operands)

    with graph.inserting_before(min(products)):
        operands = products[0].args[0], *(each.args[1] for each in products)
        node = graph.call_function(linear_at_once, operands)
    node.meta.update(example_value=value, products=fused)
    return node


def _replace(old: Node, new: Node) -> None:
    new.meta.setdefault("example_value", traced_value(old))
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
