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
from torch.fx.node import map_arg

from portable_fusions.capture import calls
from portable_fusions.capture.calls import Kind
from portable_fusions.compat import aten, traced_value
from portable_fusions.compiler import primitives
from portable_fusions.runtime.fused import AroundProducts, Fused, OfLengths

_MOST_WAITING = 256  # calls, which keeps the time linear
_MOST_HELD = 8  # results of eager calls, which waiting keeps alive
_AS_EAGERS = {Kind.COMPUTES: Kind.READS, Kind.WRITES: Kind.UNKNOWN}
_CASTS = "to", "type", "type_as", "float", "half", "bfloat16"
_SELECTS = "getitem", "gather", "sum", "mean", "amax"
_SIMPLE = {*_CASTS, "cat", "truediv", "floordiv", "mod", *primitives.BY_NAME} - {"gelu"}


def gathered(graph: Graph, *, spares_lone_ops: bool) -> Graph:
    """A new graph, in which a stretch is a call of a :class:`Fused`'s ``__call__``.

    With ``spares_lone_ops``, a simple op with nothing to fuse stays eager's.
    """
    return _Gatherer(_with_views_apart(graph), spares_lone_ops).result


def _with_views_apart(traced: Graph) -> Graph:
    """With a view and a copy into it, for each assignment at an open index."""

    def is_assignment(node: Node) -> bool:
        is_open = node.target is operator.setitem and calls.has_open_index(node)
        return (
            is_open and calls.kind_of(node) is Kind.WRITES and bool(calls.tensors_of(node.args[2]))
        )

    if not any(map(is_assignment, traced.nodes)):
        return traced
    graph = Graph()
    graph.output(graph.graph_copy(traced, {}))
    for node in filter(is_assignment, [*graph.nodes]):
        whole, index, value = map_arg(node.args, traced_value)
        if (part := aten.indexed(whole, index)).ndim == value.ndim:
            with graph.inserting_before(node):
                view = graph.call_function(operator.getitem, node.args[:2])
                copy = graph.call_method("copy_", (view, node.args[2]))
            view.meta["example_value"] = copy.meta["example_value"] = part
            graph.erase_node(node)
    return graph


def fused_of(node: Node) -> Fused | None:
    return node.meta.get("fused")


class _Gatherer:
    def __init__(self, graph: Graph, spares_lone_ops: bool) -> None:
        self.result = Graph()
        self._spares_lone_ops = spares_lone_ops
        self._kinds = {node: self._kind_of(node) for node in graph.nodes}
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._made: dict[Node, Node] = {}  # what the new graph has so far
        self._waiting: dict[Node, None] = {}
        self._views: set[Node] = set()
        self._known: dict[Any, Fused] = {}  # by their code
        self._homes: dict[Node, set[Node]] = {}  # the calls whose memory a result may share
        self._private: set[Node] = set()  # those whose memory only this graph can see
        for node, kind in self._kinds.items():
            self._find_homes(node)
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
                node.meta["unknown"] = kind is not Kind.SIZE
                self._made[node] = self.result.node_copy(node, self._made.__getitem__)

    def _kind_of(self, node: Node) -> Kind:
        kind = calls.kind_of(node)
        if self._spares_lone_ops and kind in _AS_EAGERS and calls.is_double(node):
            return _AS_EAGERS[kind]
        if kind is Kind.VIEW and calls.has_open_index(node):  # or each value would need a plan
            return Kind.READS
        return kind

    def _find_homes(self, node: Node) -> None:
        kind, given = self._kinds[node], self._touched([node])
        if node.args and (kind is Kind.WRITES or calls.only_puts(node)):
            self._homes[node] = self._homes[node.all_input_nodes[0]]
        elif kind is Kind.UNKNOWN or node.op in ("placeholder", "get_attr"):
            self._homes[node] = {node}
            if node.op != "output":  # it may keep them
                self._private -= given
        elif calls.makes_its_own_memory(node):
            self._homes[node] = {node}
            self._private.add(node)
        else:
            self._homes[node] = set() if kind is Kind.SIZE else given

    def _touched(self, nodes: Iterable[Node]) -> set[Node]:
        return {home for n in nodes for each in n.all_input_nodes for home in self._homes[each]}

    def _is_eagers_result(self, view: Node) -> bool:
        """Whether it only takes one of the tensors that an eager call has returned."""
        source = view.all_input_nodes[0]
        return source not in self._views and not torch.is_tensor(traced_value(source))

    def _prepare_for(self, eager: Node) -> None:
        needed = [each for each in eager.all_input_nodes if each not in self._made]
        puts = calls.only_puts(eager)
        written = {
            home for each in (*self._writes(), *[eager] * puts) for home in self._homes[each]
        }
        is_unknown = self._kinds[eager] is Kind.UNKNOWN and not puts
        if is_unknown or not written <= self._private or self._holds_much():
            members = self._ancestors([*needed, *self._waiting])
        else:
            members = self._ancestors(needed)
            members = self._ancestors([*members, *self._ready_kin(members)])
            while more := self._using(written & self._touched([eager, *members])) - members:
                members = self._ancestors(members | more)
        sizes = [each for each in self._waiting if self._kinds[each] is Kind.SIZE]
        for size in sizes:  # or its tensor would have to be written out
            if (own := self._ancestors([size])) - self._views - {size} <= members:
                members |= own
        if members:
            self._end_stretch(self._in_order(members), needed)

    def _in_order(self, members: set[Node]) -> list[Node]:
        """The graph's, but a lookup moves to its first user, so that no cut comes between them.

        Likewise, a product is preceded only by what it needs.
        """
        order = sorted(members, key=self._order.__getitem__)
        if members.isdisjoint(self._writes()):
            turns: dict[Node, int] = {}
            for product in filter(calls.is_product, order):
                turns = dict.fromkeys(self._ancestors([product]), len(turns)) | turns
            order.sort(key=lambda node: turns.get(node, len(turns)))
        for node in [
            n for n in order if self._kinds[n] is Kind.COMPUTES and n.target is operator.getitem
        ]:
            start = order.index(node)
            for end, later in enumerate(order[start + 1 :], start):
                written = self._homes[later] if self._kinds[later] is Kind.WRITES else set()
                if later in node.users or not written <= self._private - self._touched([node]):
                    order.insert(end, order.pop(start))
                    break
        return order

    def _writes(self) -> list[Node]:
        return [node for node in self._waiting if self._kinds[node] is Kind.WRITES]

    def _using(self, homes: set[Node]) -> set[Node]:
        """The waiting calls that use this memory. If it is written, they must keep their order."""
        return {node for node in self._waiting if homes and homes & self._touched([node])}

    def _holds_much(self) -> bool:
        if len(self._waiting) > _MOST_WAITING:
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
                is_idle = calls.name_of(node) == "dropout" and node.args  # or it would not wait
                self._made[node] = (
                    self._made[node.all_input_nodes[0]]
                    if is_idle
                    else self.result.node_copy(node, self._made.__getitem__)
                )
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
        is_chain = any(self._ancestors(each.all_input_nodes).intersection(work) for each in work)
        return not self._spares_lone_ops or is_chain or not all(map(_is_simple, work))

    def _is_dead_write(self, node: Node, members: list[Node], results: list[Node]) -> bool:
        """Whether it overwrites a whole result that only this stretch can ever read."""
        target = node.args[0] if self._kinds[node] is Kind.WRITES and node.args else None
        if not isinstance(target, Node) or target not in self._private:
            return False
        aliases = target, *(each for each in members if target in self._homes[each])
        is_read = any(each in results or each.users.keys() - members for each in aliases)
        is_aliased = any(target in self._homes[each] for each in members[: members.index(node)])
        return not (is_read or is_aliased) and calls.name_of(node) != "setitem"

    def _call(
        self, members: list[Node], tensors: list[Node], others: list[Node], results: list[Node]
    ) -> None:
        graph = Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(tensors + others)}
        for node in members:
            if self._is_dead_write(node, members, results) and node.args[0] in tensors:
                target = node.all_input_nodes[0]
                copies[target] = graph.call_function(_scratch, (copies[target],))
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        parts = {node: _parts(graph, copies[node], traced_value(node)) for node in results}
        graph.output(tuple(each for node in results for each in parts[node] or [copies[node]]))
        names = {calls.name_of(node).strip("_") for node in members if node not in self._views}
        kind: Any = OfLengths if calls.follow_lengths([*tensors, *others, *members]) else Fused
        kind = AroundProducts if any(map(calls.is_product, members)) else kind
        if (code := (kind, _spelled(graph))) not in self._known:
            self._known[code] = kind(None, GraphModule({}, graph).forward, names)
        fused = self._known[code].at_another_site()
        run = fused.__call__  # which Python calls without a detour through C

        def stretch(tensors: Any, others: Any) -> Any:
            return run(tensors, others)

        given = (tuple(self._made[each] for each in nodes) for nodes in (tensors, others))
        call = self.result.call_function(stretch, tuple(given))
        work = [n for n in members if self._kinds[n] is Kind.WRITES or calls.returns_new_memory(n)]
        call.meta["fused"] = fused
        call.meta["work"] = [(calls.name_of(n).strip("_"), calls.bytes_written(n)) for n in work]
        position = 0
        for node in results:
            count = len(parts[node])
            index = slice(position, position + count) if count else position
            self._made[node] = self.result.call_function(operator.getitem, (call, index))
            self._made[node].meta = dict(node.meta)
            position += count or 1


def _is_simple(node: Node) -> bool:
    """Whether eager is as fast as a kernel for this call alone."""
    name = calls.name_of(node).strip("_")
    return name in _SELECTS or (name in _SIMPLE and calls.is_plain_pass(node))


def _spelled(graph: Graph) -> Any:
    """Equal for the same calls, whatever their nodes are named."""
    numbers: Any = {node: {position} for position, node in enumerate(graph.nodes)}
    return tuple(
        (node.target, repr(map_arg((node.args, node.kwargs), numbers.__getitem__)))
        for node in graph.nodes
    )


def _scratch(tensor: torch.Tensor) -> torch.Tensor:
    """To write to in its place. A kernel never stores a temporary that nothing else reads."""
    return tensor.clone() if tensor.is_contiguous() else tensor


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
