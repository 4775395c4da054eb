"""Spares eager calls where a model makes its rotary tables in float64, one axis at a time.

No kernel takes float64, and on a small image the GPU waits for those dozens of tiny launches.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from portable_fusions.capture import calls
from portable_fusions.capture.calls import Kind
from portable_fusions.compat import traced_value

_MOST_BYTES = 2**12  # of a result that is kept for a second use


def thinned(traced: Graph) -> Graph:
    """A copy with fewer such calls, or the same graph."""
    made = [node for node in traced.nodes if node.op.startswith("call")]
    if not any(map(calls.is_double, made)):
        return traced
    if any(calls.kind_of(node) in (Kind.WRITES, Kind.UNKNOWN) for node in made):
        return traced
    graph = Graph()
    graph.output(graph.graph_copy(traced, {}))
    _share_constants(graph)
    for node in [*graph.nodes]:
        if node.op == "call_method" and node.target == "float" and len(node.args) == 1:
            _cast_first(node)
    return graph


def _share_constants(graph: Graph) -> None:
    """A call that reads no input gives what the same call gave before."""
    numbers: dict[Node, Any] = {}
    known: dict[Any, Node] = {}
    for node in [*graph.nodes]:
        is_constant = all(each in numbers for each in node.all_input_nodes)
        if is_constant and _is_small(node) and all(map(calls.makes_its_own_memory, node.users)):
            key = node.target, repr(map_arg((node.args, node.kwargs), numbers.__getitem__))
            if (first := known.setdefault(key, node)) is node:
                numbers[node] = {len(numbers)}
            else:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_small(node: Node) -> bool:
    is_table = torch.is_tensor(traced_value(node)) and calls.is_double(node)
    return (
        is_table and calls.makes_its_own_memory(node) and calls.bytes_written(node) <= _MOST_BYTES
    )


def _cast_first(cast: Node) -> None:
    """Before the ``repeat_interleave`` that it reads, which can then join a kernel."""
    [repeat] = cast.all_input_nodes
    is_repeat = repeat.op == "call_method" and repeat.target == "repeat_interleave"
    if not (is_repeat and len(repeat.users) == len(repeat.all_input_nodes) == 1) or cast.kwargs:
        return
    [source] = repeat.all_input_nodes
    if traced_value(source).dtype == torch.float64 and not traced_value(source).requires_grad:
        with cast.graph.inserting_before(repeat):
            early = cast.graph.call_method("float", (source,))
        early.meta["example_value"] = traced_value(source).float()
        repeat.replace_input_with(source, early)
        repeat.meta["example_value"] = traced_value(cast)
        cast.replace_all_uses_with(repeat)
        cast.graph.erase_node(cast)
