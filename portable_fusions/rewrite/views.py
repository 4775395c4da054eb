"""Takes each tensor's views in one step, since a chain of them costs as much host time as a kernel.

The geometry comes from running the chain itself, never from the trace, whose strides can differ
from eager's on axes of size one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from portable_fusions.compat import traced_value, untracked_view
from portable_fusions.rewrite import nodes
from portable_fusions.spec import PLAIN

Chain = Callable[..., Sequence[torch.Tensor]]


def shortcut(graph: Graph) -> None:
    if any(getattr(traced_value(node), "grad_fn", None) for node in graph.nodes):
        return
    for group in _groups(graph).values():
        base = group[0].all_input_nodes[0]  # read now, since another group may have replaced it
        used = [node for node in group if not set(node.users) <= set(group)]
        values = list(map(traced_value, used))
        is_slow = len(group) > 1 or nodes.calls(group[0], "unflatten")
        is_plain = all(isinstance(v, torch.Tensor) and not v.requires_grad for v in values)
        is_only_read = is_plain and all(map(_is_only_read, used))
        if not (is_slow and is_only_read and nodes.can_wait(group, group[-1])):
            continue
        sizes = {each: None for node in group for each in node.all_input_nodes if _is_size(each)}
        chain = _remembering(_extracted([base, *sizes], group, used))
        views = nodes.insert(group[0], tuple(values), chain, base, *sizes)
        for position, (node, value) in enumerate(zip(used, values, strict=True)):
            view = nodes.insert(group[0], value, operator.getitem, views, position)
            node.replace_all_uses_with(view)
        for node in reversed(group):
            graph.erase_node(node)


def _is_only_read(view: Node) -> bool:
    """Whether neither the view nor an alias of it is written, or leaves the graph."""
    for user in view.users:
        shared = (nodes.is_alias(a, b) for a in _tensors(user) for b in _tensors(view))
        if not nodes.is_read_only(user) or (any(shared) and not _is_only_read(user)):
            return False
    return True


def _tensors(node: Node) -> Sequence[Any]:
    value = traced_value(node)
    return value if isinstance(value, tuple | list) else [value]


def _is_size(node: Node) -> bool:
    return isinstance(traced_value(node), torch.SymInt)


def _groups(graph: Graph) -> dict[Node, list[Node]]:
    """For each tensor, the nodes that only view it, given sizes known before the first of them."""
    groups: dict[Node, list[Node]] = {}
    bases: dict[Node, Node] = {}
    for node in graph.nodes:
        if not nodes.calls(node, *nodes.VIEWS) or not node.args or not node.all_input_nodes:
            continue
        source, *others = node.all_input_nodes
        base = bases.get(source, source)
        first = groups.get(base, [node])[0]
        is_ready = source is node.args[0] and all(_is_size(n) and n < first for n in others)
        if is_ready and _only_views(node, base):
            bases[node] = base
            groups.setdefault(base, []).append(node)
    return groups


def _only_views(node: Node, base: Node) -> bool:
    parts, whole = _tensors(node), traced_value(base)
    return bool(parts) and all(
        nodes.is_alias(part, whole) and part.dtype == whole.dtype for part in parts
    )


def _extracted(inputs: list[Node], group: list[Node], outputs: list[Node]) -> Chain:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in group:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return GraphModule({}, graph).forward


def _remembering(chain: Chain) -> Chain:
    latest: tuple[Any, list[Any]] = (None, [])

    def views(base: torch.Tensor, *sizes: int) -> Sequence[torch.Tensor]:
        nonlocal latest
        known, geometry = latest
        key = (base.shape, base.stride(), sizes)
        if key == known:
            return [untracked_view(base, shape, strides, skip) for shape, strides, skip in geometry]
        made, start = chain(base, *sizes), base.storage_offset()
        is_plain = type(base) in PLAIN and base.numel() > 0
        if is_plain and all(view is not base and nodes.is_alias(view, base) for view in made):
            latest = key, [(tuple(v.shape), v.stride(), v.storage_offset() - start) for v in made]
        return made

    return views
