"""Gathers the fused ops and views that lie between two eager calls into one call.

On small images the host's time decides a step's, and a chain of views costs it as much as a
launch. A :class:`Stretch` makes no view that only its kernels read.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from portable_fusions.compat import traced_value
from portable_fusions.rewrite import nodes
from portable_fusions.rewrite.concatenation import allocate
from portable_fusions.rewrite.recording import Stretch

_MOST_RESULTS = 4  # a stretch holds all of its tensors until it ends
_ON_SIZES = ("size", operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv)


def gather(graph: Graph) -> None:
    views = _movable_views(graph)
    runs = list(_runs(graph, views))
    for view in sorted(views, reverse=True):
        graph.erase_node(view)
    for run in runs:
        if any(map(nodes.fused_op, run)) or sum(nodes.calls(n, *nodes.VIEWS) for n in run) > 1:
            _outline(run)


def _movable_views(graph: Graph) -> set[Node]:
    """Views that may be taken later, or more than once, and that autograd need not know of."""
    found: set[Node] = set()
    if any(getattr(traced_value(node), "grad_fn", None) for node in graph.nodes):
        return found
    for node in graph.nodes:
        if nodes.calls(node, *nodes.VIEWS) and node.args and node.all_input_nodes:
            source, *others = node.all_input_nodes
            is_whole = source in found or isinstance(traced_value(source), torch.Tensor)
            is_ready = is_whole and source is node.args[0] and all(map(_is_size, others))
            if is_ready and _only_views(node, source) and _is_only_read(node):
                found.add(node)
    return found


def _tensors(node: Node) -> Sequence[Any]:
    value = traced_value(node)
    return value if isinstance(value, tuple | list) else [value]


def _is_size(node: Node) -> bool:
    return isinstance(traced_value(node), torch.SymInt | torch.Size)


def _only_views(node: Node, source: Node) -> bool:
    parts, whole = _tensors(node), _tensors(source)[0]
    return bool(parts) and all(
        nodes.is_alias(part, whole) and part.dtype == whole.dtype and not part.requires_grad
        for part in parts
    )


def _is_only_read(view: Node) -> bool:
    """Whether neither the view nor an alias of it is written, or leaves the graph."""
    for user in view.users:
        shared = (nodes.is_alias(a, b) for a in _tensors(user) for b in _tensors(view))
        # A reshape that is a view in the trace can be a copy in eager, so no write may come first.
        is_safe = nodes.is_read_only(user) and nodes.can_wait([view], user)
        if not is_safe or (any(shared) and not _is_only_read(user)):
            return False
    return True


def _belongs(node: Node, run: Container[Node]) -> bool:
    if nodes.fused_op(node) or nodes.calls(node, allocate):
        return True
    if _is_size(node):
        return nodes.calls(node, *_ON_SIZES)
    source = node.args[0] if nodes.calls(node, operator.getitem) else None
    return source in run and not isinstance(traced_value(source), torch.Tensor)


def _runs(graph: Graph, views: set[Node]) -> Iterator[list[Node]]:
    """Each run of nodes between eager calls, with its own copies of the views that it needs."""
    run: dict[Node, Node] = {}  # its nodes, by the originals

    def taken(node: Node) -> Node:
        if node in views and node not in run:
            run[node] = graph.node_copy(node, taken)
        return run.get(node, node)

    for node in [each for each in graph.nodes if each not in views]:  # the last is the output
        if _allocates(node) and sum(map(_allocates, run)) == _MOST_RESULTS:
            yield list(run.values())
            run.clear()
        with graph.inserting_before(node):
            for view in [each for each in node.all_input_nodes if each in views]:
                node.replace_input_with(view, taken(view))
        if _belongs(node, run):
            run[node] = node
        else:
            yield list(run.values())
            run.clear()


def _allocates(node: Node) -> bool:
    return nodes.calls(node, allocate) or bool(nodes.fused_op(node) and "out" not in node.kwargs)


def _outline(run: list[Node]) -> None:
    inputs = {each: None for node in run for each in node.all_input_nodes if each not in run}
    tensors = [each for each in inputs if isinstance(traced_value(each), torch.Tensor)]
    others = [each for each in inputs if each not in tensors]
    used = [node for node in run if not set(node.users) <= set(run)]

    graph = Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(tensors + others)}
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta.clear()
    graph.output([copies[node] for node in used])

    values = tuple(map(traced_value, used))
    results = nodes.insert(run[0], values, Stretch(graph).function(), tuple(tensors), tuple(others))
    for position, (node, value) in enumerate(zip(used, values, strict=True)):
        node.replace_all_uses_with(nodes.insert(run[0], value, operator.getitem, results, position))
    for node in reversed(run):
        node.graph.erase_node(node)
