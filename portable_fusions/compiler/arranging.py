"""Gathers pieces into bodies: what one kernel does for each of its rows.

A piece's axes become rows and columns. Pieces with the same rows share a body if they share work
or memory, and those that fill alternate columns are joined into one store.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from portable_fusions import layout
from portable_fusions.compiler.indexing import Affine
from portable_fusions.compiler.inlining import Piece, Place, Split
from portable_fusions.compiler.nodes import Node, Nodes, below, uses_in
from portable_fusions.compiler.program import Program
from portable_fusions.spec import Shape

NARROW = 256  # columns, up to which many rows share a tile
MANY_RESULTS = 2**18  # which fill a GPU even if each thread takes several
_FEWEST_ROW_AXES = 2  # so that a kernel for one batch or one token also serves many
_MOST_LOADS = 48  # in one body

Columns = tuple[tuple[int, int], ...]  # sizes and strides, the innermost last


class Access(NamedTuple):
    """Where a load or a store goes in its buffer. With no ``columns`` it is one value to a row.

    In a body without reductions, ``paired`` says that it has two elements to a column of the body.
    """

    offset: int
    rows: Shape
    columns: Columns
    paired: bool = False

    @property
    def width(self) -> int:
        return math.prod(size for size, _ in self.columns)


class Store(NamedTuple):
    buffer: int
    access: Access
    value: Node
    name: str  # of the step that writes it


@dataclass
class Body:
    """``is_in_place`` if it stores over memory that it loads.

    If it ``is_tiled``, each row is one result, and only what a reduction reads has columns.
    If it ``transposes``, a load runs along its last axis of rows.
    """

    rows: Shape
    stores: list[Store]
    reduces: bool
    is_in_place: bool = False
    is_tiled: bool = False
    marks: set[Hashable] = field(default_factory=set)  # the work and the loads that it has
    transposes: bool = False

    @property
    def nodes(self) -> list[Node]:
        return below(store.value for store in self.stores)

    @property
    def loads(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "load"]


def bodies_of(pieces: Sequence[Piece], program: Program, new: Container[int]) -> list[Body]:
    nodes = Nodes()
    bodies: list[Body] = []
    found = [(piece, below([piece.value])) for piece in pieces]
    for piece, parts in sorted(found, key=lambda each: not _reductions(each[1])):
        marks = _marks(piece, parts)
        for body in bodies:
            if store := _fitted(piece, parts, body, marks, _Placer(nodes, program, piece)):
                body.stores.append(store)
                body.marks |= marks
                break
        else:
            rows, columns = _axes(piece, parts)
            sizes = tuple(piece.sizes[axis] for axis in rows)
            body = Body(sizes, [], bool(_reductions(parts)), False, _is_tiled(piece, parts), marks)
            body.stores.append(_Placer(nodes, program, piece).store(rows, columns, body))
            bodies.append(body)
    for body in bodies:
        _join_pairs(body, nodes)
        _split_late(body, nodes)
        if len(body.loads) + len(body.stores) > _MOST_LOADS:
            raise Split("it has too many operands")
    _check_overwrites(bodies, pieces, new)
    bodies = _padded([_turned(_coalesced(body, nodes), nodes) for body in bodies], nodes)
    return [_with_best_tile(body, nodes) if body.is_tiled else body for body in bodies]


def _reductions(parts: list[Node]) -> list[Node]:
    return [node for node in parts if node.kind == "reduce"]


def _long_axes(piece: Piece) -> list[int]:
    return [axis for axis, size in enumerate(piece.sizes) if size > 1]


def _count(piece: Piece, node: Node) -> int:
    """How many different elements it has."""
    places = [each.place for each in below([node]) if each.kind == "load"]
    strides = zip(*(each.address.strides for each in places), strict=True)
    sizes = *piece.sizes, max((each.width for each in places), default=1)
    return math.prod(size for size, steps in zip(sizes, strides, strict=False) if any(steps))


def _marks(piece: Piece, parts: list[Node]) -> set[Hashable]:
    """A broadcast operand is cheap to load twice, so it is no reason to share a body."""
    loads = [node for node in parts if node.kind == "load"]
    large = [each for each in loads if _count(piece, each) >= math.prod(piece.sizes)]
    return {*uses_in(parts), *((each.buffer, each.place.address.offset) for each in large)}


def _is_tiled(piece: Piece, parts: list[Node]) -> bool:
    """Whether its reductions are strided, or have many results that share all they read."""
    results, reductions = math.prod(piece.sizes), _reductions(parts)

    def is_shared(node: Node, reduction: Node) -> bool:
        terms: int = results * reduction.detail.order.width
        return results >= MANY_RESULTS and 8 * _count(piece, node) <= terms

    def suits(node: Node) -> bool:
        order, loads = node.detail.order, [n for n in below([node]) if n.kind == "load"]
        is_product = order.tree and all(is_shared(each, node) for each in loads)
        return results <= node.detail.rows and bool(order.is_strided or is_product)

    if all(map(suits, reductions)):
        for reduction in reductions:
            for node in below(reduction.inputs):
                if node.kind == "apply" and node.detail.is_math and is_shared(node, reduction):
                    raise Split("it would be computed many times", node.detail.step)
                is_across = node.kind == "load" and node.place.address.strides[-1] == 1
                if is_across and reduction.detail.order.together and not is_shared(node, reduction):
                    _split_before(reduction, piece, node)
        return bool(reductions)
    if any(node.detail.order.is_strided for node in reductions):
        unsuited = next(node for node in reductions if not suits(node))
        raise Split("its result is spread in another shape", unsuited.detail.step)
    return False


def _split_before(reduction: Node, piece: Piece, load: Node) -> None:
    """Each thread would read a row of its own. For many rows, a transposed copy is faster."""
    if _count(piece, load) > 8 * MANY_RESULTS:
        steps = [use.step for use in uses_in(below(reduction.inputs)) if use.name != "to"]
        raise Split("it reads across memory", max(steps, default=reduction.detail.step - 1))


def _axes(piece: Piece, parts: list[Node]) -> tuple[list[int], list[int]]:
    """Its rows and its columns. A reduction has one result for all columns of a row."""
    axes, reductions = _long_axes(piece), _reductions(parts)
    if not reductions:
        return axes[:-1], axes[-1:]
    if _is_tiled(piece, parts):
        return axes, []
    read = [node.place.address for node in below(reductions) if node.place]
    free = [axis for axis in axes if not any(address.strides[axis] for address in read)]
    widths = [node.detail.order.width for node in reductions]
    columns = list(free)
    while math.prod(piece.sizes[axis] for axis in columns) > max(widths):
        del columns[0]
    count = math.prod(piece.sizes[axis] for axis in columns)
    is_redone = columns != free and 2 * count < max(widths)
    is_usual = 2 * count in widths or _is_no_length(count, widths)
    if is_redone or not is_usual or (columns and piece.address.strides[columns[-1]] > 2):
        raise Split("its result is spread in another shape", reductions[-1].detail.step)
    return [axis for axis in axes if axis not in columns], columns


def _is_no_length(columns: int, widths: list[int]) -> bool:
    """Beside a reduction they are compiled in, so only a few counts may be: eighths of a row."""
    is_part = columns < max(widths) and columns % 16 == 8 * columns % max(widths) == 0
    return columns in (1, *widths) or is_part


def _fitted(
    piece: Piece, parts: list[Node], body: Body, marks: set[Hashable], placer: _Placer
) -> Store | None:
    """The piece as one more store of the body, if it belongs there."""
    rows, columns = _axes(piece, parts)
    if body.is_tiled != _is_tiled(piece, parts):
        return None
    if body.reduces and not _reductions(parts):
        axes = _long_axes(piece)
        rows, columns = axes[: len(body.rows)], axes[len(body.rows) :]
    if tuple(piece.sizes[axis] for axis in rows) != body.rows:
        return None
    width = math.prod(piece.sizes[axis] for axis in columns)
    widths = [store.access.width for store in body.stores]
    if body.reduces:
        widths += [node.detail.order.width for node in _reductions(body.nodes)]
        fits = bool(_reductions(parts)) or _is_no_length(width, widths)
    else:
        fits = max(width, *widths) <= 2 * min(width, *widths)
    strides = tuple(piece.address.strides[axis] for axis in rows)
    is_beside = any(
        (store.buffer, store.access.rows) == (piece.write.target.buffer, strides)
        and abs(store.access.offset - piece.address.offset) < min(strides, default=math.inf)
        for store in body.stores
    )
    if not fits or not (is_beside or marks & body.marks):
        return None
    return placer.store(rows, columns, body)


class _Placer:
    """Gives a piece's loads their rows and columns."""

    def __init__(self, nodes: Nodes, program: Program, piece: Piece) -> None:
        self._nodes, self._program, self._piece = nodes, program, piece
        self._placed: dict[Node, Node] = {}

    def store(self, rows: list[int], columns: list[int], body: Body) -> Store:
        self._rows, self._columns, self._body = rows, columns, body
        write, (offset, strides) = self._piece.write, self._piece.address
        access = self._access(Place(Affine(offset, (*strides, 0)), 1))
        return Store(write.target.buffer, access, self._node(self._piece.value), write.name)

    def _access(self, place: Place) -> Access:
        offset, strides = place.address
        columns = [(self._piece.sizes[axis], strides[axis]) for axis in self._columns]
        columns = [(place.width, strides[-1])] if strides[-1] else columns
        return Access(offset, tuple(strides[axis] for axis in self._rows), _merged(columns))

    def _node(self, node: Node) -> Node:
        if node not in self._placed:
            inputs = tuple(map(self._node, node.inputs))
            access = node.place and self._access(node.place)
            if node.kind == "select":
                self._placed[node] = self._selected(inputs[0], access)
            elif node.kind == "load" and not inputs and self._is_half_of_pairs(node, access):
                odd = access.offset % 2
                whole = _widened(access._replace(offset=access.offset - odd), self._body.reduces)
                inputs = (self._nodes.like(node, (), whole),)
                self._placed[node] = self._nodes("part", node.dtype, inputs, ("even", "odd")[odd])
            else:
                self._placed[node] = self._nodes.like(node, inputs, access)
        return self._placed[node]

    def _is_half_of_pairs(self, load: Node, access: Access) -> bool:
        """An aligned pair lies within one word, so its other half can be loaded too."""
        is_aligned = self._program.buffers[load.buffer].alignment >= 2 * load.dtype.itemsize
        return is_aligned and not self._body.is_tiled and _takes_alternate_columns(access)

    def _selected(self, norm: Node, access: Access) -> Node:
        width, use = norm.detail.order.width, norm.detail
        parts = {(0, ((width // 2, 2),)): "even", (1, ((width // 2, 2),)): "odd"}
        if use.row.method == "fused squares" and width <= NARROW and width.bit_count() == 1:
            parts |= {(0, ((width // 2, 1),)): "first", (width // 2, ((width // 2, 1),)): "second"}
        wanted = None if any(access.rows) else (access.offset, access.columns)
        if wanted == (0, ((width, 1),)):
            return norm
        if wanted not in parts:
            raise Split("its columns are rearranged", use.step)
        return self._nodes("part", norm.dtype, (norm,), parts[wanted])


def _merged(columns: Sequence[tuple[int, int]]) -> Columns:
    merged: list[tuple[int, int]] = []
    for size, stride in columns:
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged) if any(stride for _, stride in merged) else ()


def _takes_alternate_columns(access: Access) -> bool:
    strides = *access.rows, *(stride for _, stride in access.columns)
    return bool(access.columns) and strides[-1] == 2 and not any(each % 2 for each in strides)


def _widened(access: Access, reduces: bool) -> Access:
    """From alternate columns to all of them."""
    *outer, (size, _) = access.columns
    return Access(access.offset, access.rows, _merged([*outer, (2 * size, 1)]), not reduces)


def _join_pairs(body: Body, nodes: Nodes) -> None:
    for even in sorted(body.stores, key=lambda store: store.access.offset):
        beside = even.buffer, even.access._replace(offset=even.access.offset + 1)
        odd = next((each for each in body.stores if each[:2] == beside), None)
        if odd and even in body.stores and _takes_alternate_columns(even.access):
            value = nodes("join", even.value.dtype, (even.value, odd.value))
            joined = even._replace(access=_widened(even.access, body.reduces), value=value)
            body.stores = [
                joined if each is even else each for each in body.stores if each is not odd
            ]


def _split_late(body: Body, nodes: Nodes) -> None:
    """What is done to both halves of the pairs is done before they are taken apart."""
    lifted: dict[Node, tuple[Node, str]] = {}  # the whole that each is a part of, and which
    wide = wide_among(body.nodes)
    for node in body.nodes:
        parts = [lifted.get(each) for each in node.inputs if each in wide]
        if node.kind == "part":
            lifted[node] = node.inputs[0], node.detail
        elif node.kind == "apply" and all(parts) and len(sides := {p[1] for p in parts if p}) == 1:
            inputs = tuple(lifted[each][0] if each in wide else each for each in node.inputs)
            lifted[node] = nodes.like(node, inputs, None), sides.pop()
    halves = Counter(whole for whole, _ in lifted.values())
    made: dict[Node, Node] = {}
    for node in body.nodes:
        whole, side = lifted.get(node, (node, None))
        if side and halves[whole] == 2:
            made[node] = nodes("part", node.dtype, (whole,), side)
        else:
            made[node] = nodes.like(node, tuple(made[each] for each in node.inputs), node.place)
    body.stores = [each._replace(value=made[each.value]) for each in body.stores]


def wide_among(nodes: Sequence[Node]) -> set[Node]:
    """Those that have columns, given each after its inputs."""
    wide: set[Node] = set()
    for node in nodes:
        if node.kind == "reduce":
            is_wide = node.detail.row.is_norm
        else:
            is_spread = node.kind == "join" or (node.kind == "load" and node.place.columns)
            is_wide = is_spread or not wide.isdisjoint(node.inputs)
        if is_wide:
            wide.add(node)
    return wide


def _check_overwrites(bodies: list[Body], pieces: Sequence[Piece], new: Container[int]) -> None:
    """Programs run in any order, so only the one that stores an element may load it."""
    first = {piece.write.target.buffer: piece.write.step for piece in reversed(pieces)}
    stores = [(body, store) for body in bodies for store in body.stores if store.buffer not in new]
    for body in bodies if stores else ():
        own = {store[:2] for store in body.stores}
        for load in body.loads:
            if (load.buffer, load.place) in own and not load.inputs:
                body.is_in_place = True
                continue
            start, end = _reach(load.place, body)
            for writer, store in stores:
                begins, ends = _reach(store.access, writer)
                if store.buffer == load.buffer and (load.inputs or (start < ends and begins < end)):
                    raise Split("it overwrites what it reads elsewhere", first[store.buffer] - 1)


def _reach(access: Access, body: Body) -> tuple[int, int]:
    sizes, strides = zip(
        *zip(body.rows, access.rows, strict=True), *access.columns, (1, 0), strict=True
    )
    return access.offset, access.offset + layout.extent(sizes, strides)


def _coalesced(body: Body, nodes: Nodes) -> Body:
    """With as few axes as all its accesses allow. Without reductions, rows may join the columns."""
    accesses = [store.access for store in body.stores] + [load.place for load in body.loads]
    axes = list(enumerate(body.rows))  # each with the axis that has its stride, and its size
    factor = 1
    if (
        not body.reduces
        and len({each.width >> each.paired for each in accesses if each.columns}) == 1
    ):
        while axes and all(
            each.rows[axes[-1][0]] == factor * math.prod(*each.columns or [[0]])
            for each in accesses
        ):
            factor *= axes.pop()[1]
    merged: list[tuple[int, int]] = []
    for axis, size in axes:
        if merged and all(each.rows[merged[-1][0]] == size * each.rows[axis] for each in accesses):
            size *= merged.pop()[1]
        merged.append((axis, size))

    def moved(access: Access) -> Access:
        rows = tuple(access.rows[axis] for axis, _ in merged)
        columns = tuple((size * factor, stride) for size, stride in access.columns)
        return access._replace(rows=rows, columns=columns)

    rows = tuple(size for _, size in merged)
    return replace(body, rows=rows, stores=with_accesses(body.stores, moved, nodes))


def _with_best_tile(body: Body, nodes: Nodes) -> Body:
    """With the two axes last for which a tile needs the fewest fetches to a result."""
    walks = [(each.access.rows, 1) for each in body.stores]
    for load in body.loads:  # a gathered one jumps wherever its index moves
        places = [each.place for each in below([load]) if each.kind == "load"]
        strides = [load.place.rows, *([2 * step for step in each.rows] for each in places[:-1])]
        walks.append((tuple(map(sum, zip(*strides, strict=True))), max(p.width for p in places)))

    def cost(tile: tuple[int, ...]) -> float:
        """A warp's lanes lie along the second axis, and it loads for each row in turn."""
        down, along = tile
        height, breadth = min(body.rows[down], 32), min(body.rows[along], 32)
        fetches = sum(
            steps * (height if strides[down] else 4) * (breadth if strides[along] > 1 else 1)
            for strides, steps in walks
        )
        return fetches / (height * breadth)

    axes = range(len(body.rows))
    tile = min(reversed([*itertools.permutations(axes, 2)]), key=cost)
    return _ending_in(tile, body, nodes)


def _turned(body: Body, nodes: Nodes) -> Body:
    """With that axis of rows last along which a load is dense, if one is."""
    loads = [each.place for each in body.loads if not each.inputs]
    across = [x for x in loads if x.columns and x.columns[0][1] > 2 and 1 in x.rows]
    axes = [x.rows.index(1) for x in across if not _wastes_tiles(x, body.rows)]
    is_paired = any(each.paired for each in (*loads, *(store.access for store in body.stores)))
    if body.reduces or is_paired or not axes:
        return body
    return replace(_ending_in(axes[:1], body, nodes), transposes=True)


def _wastes_tiles(access: Access, rows: Shape) -> bool:
    """Few elements always get tiles, so that a short length needs no other kernel."""
    is_large = math.prod(rows) * access.width > 8 * MANY_RESULTS
    return is_large and (access.width < 16 or rows[access.rows.index(1)] < 8)


def _ending_in(axes: Sequence[int], body: Body, nodes: Nodes) -> Body:
    order = *(axis for axis in range(len(body.rows)) if axis not in axes), *axes

    def moved(access: Access) -> Access:
        return access._replace(rows=tuple(access.rows[axis] for axis in order))

    rows = tuple(body.rows[axis] for axis in order)
    return replace(body, rows=rows, stores=with_accesses(body.stores, moved, nodes))


def _padded(bodies: list[Body], nodes: Nodes) -> list[Body]:
    """Those that do the same work get as many axes, so that they can share a launch."""
    works = [[node.kind for node in body.nodes] for body in bodies]
    for body, work in zip(bodies, works, strict=True):
        alike = (each for each, its in zip(bodies, works, strict=True) if its == work)
        more = max(_FEWEST_ROW_AXES + body.is_tiled, *(len(each.rows) for each in alike)) - len(
            body.rows
        )
        body.rows = (1,) * more + body.rows
        body.stores = with_accesses(body.stores, functools.partial(_with_axes, more), nodes)
    return bodies


def _with_axes(count: int, access: Access) -> Access:
    return access._replace(rows=(0,) * count + access.rows)


def with_accesses(
    stores: list[Store], moved: Callable[[Access], Access], nodes: Nodes
) -> list[Store]:
    made: dict[Node, Node] = {}
    for node in below(store.value for store in stores):
        inputs = tuple(made[each] for each in node.inputs)
        made[node] = nodes.like(node, inputs, node.place and moved(node.place))
    return [each._replace(access=moved(each.access), value=made[each.value]) for each in stores]
