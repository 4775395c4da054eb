"""Gathers pieces into bodies: what one kernel does for each of its rows.

A piece's axes become rows and columns. Pieces with the same rows share a body if they share work
or memory, and those that fill alternate columns are joined into one store.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from portable_fusions import layout
from portable_fusions.compiler.indexing import Affine
from portable_fusions.compiler.inlining import Piece, Place, Split
from portable_fusions.compiler.nodes import Node, Nodes, below, uses_in
from portable_fusions.compiler.program import Program
from portable_fusions.spec import Shape

NARROW = 256  # columns, up to which many rows share a tile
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
    """``is_in_place`` if it stores over memory that it loads."""

    rows: Shape
    stores: list[Store]
    reduces: bool
    is_in_place: bool = False
    marks: set[Hashable] = field(default_factory=set)  # the work and the loads that it has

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
            reduces = bool(_reductions(parts))
            store = _Placer(nodes, program, piece).store(rows, columns, reduces=reduces)
            bodies.append(Body(tuple(piece.sizes[a] for a in rows), [store], reduces, False, marks))
    for body in bodies:
        _join_pairs(body, nodes)
        _split_late(body, nodes)
        if len(body.loads) + len(body.stores) > _MOST_LOADS:
            raise Split("it has too many operands")
    _check_overwrites(bodies, pieces, new)
    return _padded([_coalesced(body, nodes) for body in bodies], nodes)


def _reductions(parts: list[Node]) -> list[Node]:
    return [node for node in parts if node.kind == "reduce"]


def _long_axes(piece: Piece) -> list[int]:
    return [axis for axis, size in enumerate(piece.sizes) if size > 1]


def _marks(piece: Piece, parts: list[Node]) -> set[Hashable]:
    """A broadcast operand is cheap to load twice, so it is no reason to share a body."""

    def count(place: Place) -> int:
        sizes = zip((*piece.sizes, place.width), place.address.strides, strict=True)
        return math.prod(size for size, stride in sizes if stride)

    loads = [node for node in parts if node.kind == "load"]
    large = [each for each in loads if count(each.place) >= math.prod(piece.sizes)]
    return {*uses_in(parts), *((each.buffer, each.place.address.offset) for each in large)}


def _axes(piece: Piece, parts: list[Node]) -> tuple[list[int], list[int]]:
    """Its rows and its columns. A reduction has one result for all columns of a row."""
    axes, reductions = _long_axes(piece), _reductions(parts)
    if not reductions:
        return axes[:-1], axes[-1:]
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
    return placer.store(rows, columns, reduces=body.reduces)


class _Placer:
    """Gives a piece's loads their rows and columns."""

    def __init__(self, nodes: Nodes, program: Program, piece: Piece) -> None:
        self._nodes, self._program, self._piece = nodes, program, piece
        self._placed: dict[Node, Node] = {}

    def store(self, rows: list[int], columns: list[int], *, reduces: bool) -> Store:
        self._rows, self._columns, self._reduces = rows, columns, reduces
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
                whole = _widened(access._replace(offset=access.offset - odd), self._reduces)
                inputs = (self._nodes.like(node, (), whole),)
                self._placed[node] = self._nodes("part", node.dtype, inputs, ("even", "odd")[odd])
            else:
                self._placed[node] = self._nodes.like(node, inputs, access)
        return self._placed[node]

    def _is_half_of_pairs(self, load: Node, access: Access) -> bool:
        """An aligned pair lies within one word, so its other half can be loaded too."""
        is_aligned = self._program.buffers[load.buffer].alignment >= 2 * load.dtype.itemsize
        return is_aligned and _takes_alternate_columns(access)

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
    return Body(rows, with_accesses(body.stores, moved, nodes), body.reduces, body.is_in_place)


def _padded(bodies: list[Body], nodes: Nodes) -> list[Body]:
    """Those that do the same work get as many axes, so that they can share a launch."""
    works = [[node.kind for node in body.nodes] for body in bodies]
    for body, work in zip(bodies, works, strict=True):
        alike = (each for each, its in zip(bodies, works, strict=True) if its == work)
        more = max(_FEWEST_ROW_AXES, *(len(each.rows) for each in alike)) - len(body.rows)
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
