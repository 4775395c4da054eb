"""Describes the work that a rewritten graph still leaves to eager."""

from __future__ import annotations

import math
from collections import Counter

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from portable_fusions import compat
from portable_fusions.compat import traced_value
from portable_fusions.ops.rope import interleaved
from portable_fusions.rewrite.nodes import PRODUCTS, VIEWS, calls, fused_op, is_alias, name_of
from portable_fusions.rewrite.patterns import read_product


def near_misses(graph: Graph, objections: dict[Node, str]) -> Counter[str]:
    """Calls that usually begin a chain. If one is left, a rule has probably stopped matching."""
    return Counter(
        f"{name_of(node)}: {objections.get(node, 'no rule matches the arithmetic around it')}"
        for node in graph.nodes
        if calls(node, F.layer_norm, torch.view_as_complex, interleaved)
        or (calls(node, F.silu) and _is_multiplied(node))
    )


def _is_multiplied(node: Node) -> bool:
    return any(read_product(u) or (calls(u, "to") and _is_multiplied(u)) for u in node.users)


def largest_chain(graph: Graph) -> list[str]:
    """The connected eager calls that write the most bytes, matrix products and attention aside."""
    chains: dict[Node, frozenset[Node]] = {}  # for a view, the chain that made its base
    for node in graph.nodes:
        is_eager = node.op.startswith("call") and not fused_op(node)
        if is_eager and not calls(node, *PRODUCTS):
            joined = frozenset([node]).union(*(chains.get(n, ()) for n in node.all_input_nodes))
            chains.update(dict.fromkeys(joined, joined))
    largest = max(chains.values(), key=lambda chain: sum(map(_written, chain)), default=())
    return [name_of(node) for node in sorted(largest) if _written(node)]


def _written(node: Node) -> int:
    value = traced_value(node)
    if not isinstance(value, torch.Tensor) or calls(node, *VIEWS):
        return 0
    if any(is_alias(value, traced_value(each)) for each in node.all_input_nodes):
        return 0
    return math.prod(map(compat.present_size, value.shape)) * value.element_size()
