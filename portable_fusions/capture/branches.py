"""Lets a trace follow a branch on its arguments' values, such as whether a mask has any padding.

The condition becomes a guard, which is computed before each call as eager would compute it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from portable_fusions.capture import calls
from portable_fusions.compat import guarding

_MOST_CALLS = 16
# None of these writes or draws, and each is quick.
_CHEAP = {
    *("all", "any", "sum", "max", "min", "cumsum", "diff", "arange", "size", "numel", "getitem"),
    *("to", "bool", "unsqueeze", "expand", "view", "eq", "ne", "lt", "le", "gt", "ge"),
    *("add", "sub", "mul", "invert", "and", "and_", "or", "or_"),
}
_HARMLESS = calls.Kind.VIEW, calls.Kind.SIZE, calls.Kind.COMPUTES, calls.Kind.READS


def condition_of(node: Node) -> Callable[[dict[str, Any]], bool] | None:
    """From a call's variables to the truth of that tensor. None if it is no cheap thing to ask."""
    needed = [node]
    for each in needed:
        needed += [x for x in each.all_input_nodes if x not in needed]
        if len(needed) > 2 * _MOST_CALLS:
            return None
    steps = [each for each in needed if each.op != "placeholder"]
    if len(steps) > _MOST_CALLS or not all(map(_is_cheap, steps)) or _may_be_written(needed):
        return None
    graph, copies, readers = Graph(), dict[Node, Node](), []
    for each in sorted(needed, key=lambda x: (x.op != "placeholder", x)):
        if each.op == "placeholder":
            readers.append(guarding.reader_of(each))
        copies[each] = graph.node_copy(each, copies.__getitem__)
        copies[each].meta, copies[each].type = {}, None
    graph.output(copies[node])
    if None in readers:
        return None
    compute, known = GraphModule({}, graph).forward, [*filter(None, readers)]
    return lambda variables: bool(compute(*[read(variables) for read in known]))


def _is_cheap(node: Node) -> bool:
    name = calls.name_of(node).removeprefix("__").removesuffix("__")
    return calls.is_torchs(node) and name in _CHEAP and "out" not in node.kwargs


def _may_be_written(needed: list[Node]) -> bool:
    """By any other call so far."""
    aliases = {*needed}
    for node in needed[0].graph.nodes:
        if not aliases.isdisjoint(node.all_input_nodes):
            if not _is_cheap(node) and calls.kind_of(node) not in _HARMLESS:
                return True
            if calls.tensors_of(node) and not calls.makes_its_own_memory(node):
                aliases.add(node)
    return False
