"""Follows what a group leaves in memory back to what it found there.

The result is a list of pieces. Each stores one expression over a box of elements, so no kernel has
to ask which part of a concatenation it is in.
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

from portable_fusions import layout
from portable_fusions.compiler import indexing
from portable_fusions.compiler.indexing import Affine, Cut, Factor, Irregular
from portable_fusions.compiler.lowering import Call, Column, Formula, Gathered, Read, Write
from portable_fusions.compiler.nodes import Node, Nodes, below
from portable_fusions.compiler.program import Ref
from portable_fusions.spec import Shape

_MOST_ATTEMPTS = 160  # at pieces, beyond one for each write
_COMMUTATIVE = "{self} * {other}", "{self} + {other}"
_MOST_NODES = 400  # in one piece


class Split(Exception):
    """The group cannot be compiled whole. It should end ``after`` this step, or else be halved."""

    def __init__(self, reason: str, after: int | None = None) -> None:
        super().__init__(reason)
        self.after = after


class Place(NamedTuple):
    """A load's address. Its last stride is along a reduction's row, of ``width`` elements."""

    address: Affine
    width: int


class Piece(NamedTuple):
    """``value`` goes to ``address`` in the target's buffer, at each point of a box of ``sizes``."""

    write: Write
    sizes: Shape
    address: Affine
    value: Node


class _Walk(NamedTuple):
    """A box, and its position in some write's views. Its last axis is a reduction's row."""

    sizes: Shape
    position: Sequence[Affine]

    def address(self, view: Ref) -> Affine:
        return indexing.address(view, self.position, len(self.sizes))


def pieces_of(writes: Sequence[Write], kept: Container[int], new: Container[int]) -> list[Piece]:
    """Those of the ``kept`` buffers. The ``new`` ones are made by the group itself."""
    inliner = _Inliner(writes, new)
    pieces = [
        piece for write in writes if write.target.buffer in kept for piece in inliner.pieces(write)
    ]
    for write in writes:
        # A bad index must fail, whether or not its result is used.
        if isinstance(write.value, Gathered) and write not in inliner.fully_gathered:
            raise Split("only some of what it selects is used", write.step)
    return pieces


class _Inliner:
    def __init__(self, writes: Sequence[Write], new: Container[int]) -> None:
        self.fully_gathered: set[Write] = set()
        self._new, self._nodes, self._is_selecting = new, Nodes(), False
        self._attempts = _MOST_ATTEMPTS + len(writes)
        self._known: dict[Hashable, Node] = {}
        self._writes: dict[int, list[tuple[Write, list[Ref]]]] = {}  # the latest first
        for write in writes:
            views = indexing.coalesced(write.target, write.views)
            self._writes.setdefault(write.target.buffer, []).insert(0, (write, views))

    def pieces(self, write: Write) -> Iterator[Piece]:
        target = write.target
        axes = [axis for axis, size in enumerate(target.shape) if size > 1]
        axes.sort(key=lambda axis: -target.strides[axis])
        position = [
            Affine(0, (*(int(each == axis) for each in axes), 0))
            for axis in range(len(target.shape))
        ]
        ahead = [_Walk((*(target.shape[axis] for axis in axes), 1), position)]
        while ahead:
            self._attempts -= 1
            if self._attempts < 0:
                raise Split("it has too many parts")
            walk = ahead.pop()
            try:
                yield from self._piece(write, walk)
            except (Factor, Cut) as division:
                ahead += _divided(walk, division)

    def _piece(self, write: Write, walk: _Walk) -> Iterator[Piece]:
        long = [axis for axis, size in enumerate(walk.sizes) if size > 1]
        if len(long) > 1 and walk.sizes[long[-1]] == 2:  # pairs are joined again in registers
            raise Cut(long[-1], 1)
        address = walk.address(write.target)
        for later, (target, *_) in self._writes[write.target.buffer]:
            if later is write:
                break
            if self._position(target, address, walk.sizes, later.step - 1) is not None:
                return
        self._known.clear()
        value = self._value(write.value, write, write.views, walk)
        yield Piece(write, walk.sizes[:-1], Affine(address.offset, address.strides[:-1]), value)

    def _position(self, view: Ref, place: Affine, sizes: Shape, blamed: int) -> list[Affine] | None:
        try:
            return indexing.position_in(view, place, sizes)
        except (Factor, Cut) as division:
            if division.axis < len(sizes) - 1:
                raise
            raise Split("a reduction's row is made of several parts", blamed) from None
        except Irregular:
            raise Split("a view of its result has no regular place in it", blamed) from None

    def _read(self, view: Ref, place: Affine, sizes: Shape, step: int) -> Node:
        """What the step finds at that place in the view's buffer."""
        sizes = *sizes[:-1], sizes[-1] if place.strides[-1] else 1
        key = view.buffer, view.dtype, place, sizes, self._version(view.buffer, step)
        if key not in self._known:
            if len(self._known) > _MOST_NODES:
                raise Split("it is too long")
            self._known[key] = self._traced_back(view, place, sizes, step)
        return self._known[key]

    def _version(self, buffer: int, step: int) -> Write | None:
        return next((write for write, _ in self._writes.get(buffer, ()) if write.step < step), None)

    def _traced_back(self, view: Ref, place: Affine, sizes: Shape, step: int) -> Node:
        for write, (target, *views) in self._writes.get(view.buffer, ()):
            if write.step >= step:
                continue
            if (position := self._position(target, place, sizes, write.step)) is not None:
                return self._value(write.value, write, views, _Walk(sizes, position))
        if view.buffer in self._new:
            raise Split("it reads memory that nothing has written", step - 1)
        return self._nodes("load", view.dtype, (), None, view.buffer, Place(place, sizes[-1]))

    def _value(self, value: Formula, write: Write, views: Sequence[Ref], walk: _Walk) -> Node:
        if isinstance(value, Call):
            inputs = [self._value(each, write, views, walk) for each in value.inputs]
            if value.use.formula in _COMMUTATIVE:  # so that either spelling is one kernel
                inputs.sort(key=self._nodes.rank, reverse=True)
            return self._nodes.of_use(value.use, *inputs)
        view, sizes = views[value.view], walk.sizes
        place = walk.address(view)
        if isinstance(value, Column):
            norm = self._value(value.norm, write, views, walk)
            if any(map(_is_across, below(norm.inputs[:1]))):
                raise Split("its rows are not dense", write.step - 1)
            width = sizes[-1] if place.strides[-1] else 1
            return self._nodes("select", norm.dtype, (norm,), place=Place(place, width))
        if isinstance(value, Gathered):
            return self._gathered(value, write, views, walk)
        assert isinstance(value, Read)
        if value.width:
            if place.strides[-1]:
                raise Split("its results are reduced again", write.step)
            place = Affine(place.offset, (*place.strides[:-1], value.stride))
            sizes = *sizes[:-1], value.width
        return self._read(view, place, sizes, write.step)

    def _gathered(self, value: Gathered, write: Write, views: Sequence[Ref], walk: _Walk) -> Node:
        """What it selects from is computed only where it selects: each load takes the index."""
        source, indices, gather = views[value.view], views[value.by], value.gather
        if self._is_selecting:
            raise Split("only some of what it selects may be used", write.step)
        if indices.buffer in self._new or self._version(indices.buffer, write.step):
            # A probe could not keep a computed index within its bounds.
            last = self._version(indices.buffer, write.step)
            raise Split("its indices are computed", last.step if last else write.step - 1)
        at = walk.address(indices)
        moving = (size for size, stride in zip(walk.sizes, at.strides, strict=True) if stride)
        if math.prod(moving) >= value.indices and not _overlaps(at, walk.sizes):
            self.fully_gathered.add(write)
        index, place = self._read(indices, at, walk.sizes, write.step), walk.address(source)
        place = Affine(place.offset, (gather.stride, *place.strides))  # with an axis for the index
        self._is_selecting = True
        try:
            whole = self._read(source, place, (gather.bound, *walk.sizes), write.step)
        except (Factor, Cut) as division:
            if not division.axis:
                raise Split("what it selects from has several parts", write.step - 1) from None
            division.axis -= 1
            raise
        finally:
            self._is_selecting = False
        made: dict[Node, Node] = {}
        for node in below([whole]):
            if node.kind == "reduce":
                raise Split("it selects from a reduction's results", node.detail.step)
            if node.kind == "load":
                (offset, (jump, *strides)), width = node.place
                moved = Place(Affine(offset, tuple(strides)), width)
                inputs, how = (index,) * bool(jump), gather._replace(stride=jump) if jump else None
                made[node] = self._nodes("load", node.dtype, inputs, how, node.buffer, moved)
            else:
                made[node] = self._nodes.like(node, tuple(made[n] for n in node.inputs), None)
        if not any(node.kind == "load" and node.inputs for node in made.values()):
            raise Split("no load would check its indices", write.step - 1)
        return made[whole]


def _is_across(node: Node) -> bool:
    """Whether it loads a transposed row, of whose fetches one program would use little."""
    *outer, along = node.place.address.strides if node.kind == "load" else (0,)
    return along > 2 and 1 in outer


def _overlaps(place: Affine, sizes: Shape) -> bool:
    moving = [(size, stride) for size, stride in zip(sizes, place.strides, strict=True) if stride]
    return layout.may_overlap_itself([size for size, _ in moving], [step for _, step in moving])


def _divided(walk: _Walk, division: Factor | Cut) -> list[_Walk]:
    """The last part first."""
    axis, (sizes, position) = division.axis, walk
    before, size, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
    if isinstance(division, Factor):
        inner = division.inner
        sizes = *before, size // inner, inner, *after
        return [_Walk(sizes, [each.factored(axis, inner) for each in position])]
    return [
        _Walk((*before, length, *after), [each.sliced(axis, start, length) for each in position])
        for start, length in ((division.at, size - division.at), (0, division.at))
    ]
