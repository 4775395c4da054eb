"""Gathers the calls that the compiler knows into stretches, between those that stay eager's.

A call waits until an eager one needs its result, so ``silu(gate(x)) * up(x)`` is one stretch. A
view is taken anew by each stretch that reads it, and is made only if eager needs it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from portable_fusions.capture import calls
from portable_fusions.capture.calls import Kind
from portable_fusions.compat import traced_value
from portable_fusions.compiler import primitives
from portable_fusions.runtime.fused import Fused

_MOST_WAITING = 256  # calls, which keeps the time linear
_MOST_HELD = 8  # results of eager calls, which waiting keeps alive
_CASTS = "to", "type", "type_as", "float", "half", "bfloat16", "truediv"


def gathered(graph: Graph, *, spares_lone_ops: bool) -> Graph:
    """A new graph, in which a stretch is a call of a :class:`Fused`'s ``__call__``.

    With ``spares_lone_ops``, a pointwise op with nothing to fuse stays eager's.
    """
    return _Gatherer(graph, spares_lone_ops).result


def fused_of(node: Node) -> Fused | None:
    return node.meta.get("fused")


class _Gatherer:
    def __init__(self, graph: Graph, spares_lone_ops: bool) -> None:
        self.result = Graph()
        self._spares_lone_ops = spares_lone_ops
        self._kinds = {node: calls.kind_of(node) for node in graph.nodes}
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._made: dict[Node, Node] = {}  # what the new graph has so far
        self._waiting: dict[Node, None] = {}
        self._views: set[Node] = set()
        for node, kind in self._kinds.items():
            if kind is Kind.VIEW and self._is_eagers_result(node):
                self._kinds[node] = Kind.READS
                self._made[node] = self.result.node_copy(node, self._made.__getitem__)
            elif kind is Kind.VIEW:
                self._views.add(node)
            elif kind in (Kind.COMPUTES, Kind.WRITES) or (
                kind is Kind.SIZE and not all(each in self._made for each in node.all_input_nodes)
            ):
                self._waiting[node] = None
            else:
                may_raise = kind is not Kind.SIZE or (self._writes() and not _is_sure(node))
                if may_raise and node.op != "placeholder":
                    self._prepare_for(node)
                self._made[node] = self.result.node_copy(node, self._made.__getitem__)

    def _is_eagers_result(self, view: Node) -> bool:
        """Whether it only takes one of the tensors that an eager call has returned."""
        source = view.all_input_nodes[0]
        return source not in self._views and not torch.is_tensor(traced_value(source))

    def _prepare_for(self, eager: Node) -> None:
        needed = [each for each in eager.all_input_nodes if each not in self._made]
        if self._kinds[eager] is Kind.UNKNOWN or self._must_end():
            members = self._ancestors([*needed, *self._waiting])
        else:
            members = self._ancestors(needed)
            members = self._ancestors([*members, *self._ready_kin(members)])
        sizes = [each for each in self._waiting if self._kinds[each] is Kind.SIZE]
        for size in sizes:  # or its tensor would have to be written out
            if (own := self._ancestors([size])) - self._views - {size} <= members:
                members |= own
        if members:
            self._end_stretch(sorted(members, key=self._order.__getitem__), needed)

    def _writes(self) -> bool:
        return any(self._kinds[node] is Kind.WRITES for node in self._waiting)

    def _must_end(self) -> bool:
        """Nothing may pass an in-place call, and waiting must not hold much memory."""
        if len(self._waiting) > _MOST_WAITING or self._writes():
            return True
        given = {each for node in self._ancestors(self._waiting) for each in node.all_input_nodes}
        held = [
            n for n in given if n.op != "placeholder" and n in self._made and n not in self._views
        ]
        return sum(bool(calls.tensors_of(each)) for each in held) > _MOST_HELD

    def _ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """Those of the nodes and of their inputs that a stretch would have to compute."""
        found, ahead = set(), list(nodes)
        while ahead:
            node = ahead.pop()
            if node not in found and (node in self._waiting or node in self._views):
                found.add(node)
                ahead += node.all_input_nodes
        return found

    def _ready_kin(self, members: set[Node]) -> list[Node]:
        """What later eager calls need of the members' work, and can be computed now."""
        kin = members - self._views
        for node in self._waiting:
            if any(self._source(each) in kin for each in node.all_input_nodes):
                kin.add(node)
        return [
            node
            for node in kin - members
            if any(self._kinds[user] in (Kind.READS, Kind.UNKNOWN) for user in self._readers(node))
        ]

    def _source(self, node: Node) -> Node:
        while self._kinds[node] is Kind.VIEW:
            node = node.all_input_nodes[0]
        return node

    def _readers(self, node: Node) -> Iterable[Node]:
        """Its users, and those of its views in their place."""
        for user in node.users:
            yield from self._readers(user) if self._kinds[user] is Kind.VIEW else (user,)

    def _is_used_later(self, node: Node, members: set[Node], needed: list[Node]) -> bool:
        """A view that the next call alone needs is a result itself, and its base need not be."""
        return any(
            (
                user not in members
                or self._is_used_later(user, members, needed)
                or (user in needed and len(user.users) > 1)
            )
            if self._kinds[user] is Kind.VIEW
            else user not in members and not (node in needed and node in self._views)
            for user in node.users
        )

    def _end_stretch(self, members: list[Node], needed: list[Node]) -> None:
        inside = set(members)
        inputs = [
            *dict.fromkeys(
                each for node in members for each in node.all_input_nodes if each not in inside
            )
        ]
        tensors = [each for each in inputs if isinstance(traced_value(each), torch.Tensor)]
        others = [each for each in inputs if each not in tensors]
        if not tensors or any(map(calls.tensors_of, others)) or not self._pays(members):
            for node in members:
                self._made[node] = self.result.node_copy(node, self._made.__getitem__)
        else:
            results = [
                n
                for n in members
                if n in needed or (n not in self._views and self._is_used_later(n, inside, needed))
            ]
            self._call(members, tensors, others, results)
        for node in members:
            self._waiting.pop(node, None)

    def _pays(self, members: list[Node]) -> bool:
        work = [n for n in members if self._kinds[n] is Kind.WRITES or calls.returns_new_memory(n)]
        if not work:  # a plan takes less of the host's time than two views
            return sum(self._kinds[each] is Kind.VIEW for each in members) > 1
        name = calls.name_of(work[0]).strip("_")
        is_lone = len(work) == 1 and (name in primitives.BY_NAME or name in _CASTS)
        return not (is_lone and self._spares_lone_ops)

    def _call(
        self, members: list[Node], tensors: list[Node], others: list[Node], results: list[Node]
    ) -> None:
        graph = Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(tensors + others)}
        for node in members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        parts = {node: _parts(graph, copies[node], traced_value(node)) for node in results}
        graph.output(tuple(each for node in results for each in parts[node] or [copies[node]]))
        names = {calls.name_of(node).strip("_") for node in members if node not in self._views}
        fused = Fused(None, GraphModule({}, graph).forward, names)

        def stretch(tensors: Any, others: Any) -> Any:
            return fused(tensors, others)

        given = (tuple(self._made[each] for each in nodes) for nodes in (tensors, others))
        call = self.result.call_function(stretch, tuple(given))
        call.meta["fused"] = fused
        position = 0
        for node in results:
            count = len(parts[node])
            index = slice(position, position + count) if count else position
            self._made[node] = self.result.call_function(operator.getitem, (call, index))
            self._made[node].meta = dict(node.meta)
            position += count or 1


def _is_sure(size: Node) -> bool:
    """Whether this arithmetic on numbers cannot fail, as a division by zero does."""
    name = calls.name_of(size)
    by_constant = name in ("floordiv", "truediv", "mod") and not isinstance(size.args[1], Node)
    return by_constant or name in ("size", "numel", "getitem", "item", "add", "sub", "mul", "neg")


def _parts(graph: Graph, node: Node, value: Any) -> list[Node]:
    """A plan returns no nested tuple."""
    is_several = isinstance(value, tuple | list) and not isinstance(value, torch.Size)
    return [
        graph.call_function(operator.getitem, (node, i))
        for i in range(len(value) if is_several else 0)
    ]
