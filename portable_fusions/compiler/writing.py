"""Spells a body's expressions out in Triton, one step to a line. The templates add the rest.

Nothing of the user's enters the text. Names come from the tables of primitives, and numbers are
arguments.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from portable_fusions.backends.registry import TABLE
from portable_fusions.compiler.arranging import Access, Body, Store, wide_among
from portable_fusions.compiler.kernel import Binding, Kernel, Parameter
from portable_fusions.compiler.nodes import Node, Use, names_in, uses_in
from portable_fusions.compiler.primitives import Primitive
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.layout import WIDEST_ACCESS, inverse
from portable_fusions.spec import Pointer, Shape, dtype_name

_MOST_NAMED = 6  # steps in a kernel's name

Alignment = Callable[[int, int, torch.dtype], int]  # in bytes, of an offset in a buffer


class Tile(NamedTuple):
    """``length`` columns from ``start`` or, without one, the ``step``-th such run in a loop."""

    start: int | None
    length: int

    def scaled(self, factor: float) -> Tile:
        return Tile(self.start and int(self.start * factor), int(self.length * factor))


class Stream(NamedTuple):
    """A pointer argument. ``placed`` gives its access under a binding."""

    name: str
    vector: int  # elements that one aligned access may take
    placed: Callable[[Binding], Access]


def triton_type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"


def listed(names: list[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


class Writer(abc.ABC):
    """Floats are held as fp32, whatever dtype they have been rounded to."""

    def __init__(self, body: Body, tuning: Tuning, alignment: Alignment) -> None:
        self.body, self.tuning, self._alignment = body, tuning, alignment
        self.nodes = body.nodes
        self.head: list[str] = []  # outside any loop
        self.lines: list[str] = []
        self.indent = ""
        self.known: dict[Hashable, str] = {}  # the variables that are in scope
        self._parameters: dict[Hashable, Parameter] = {}
        self._streams: dict[tuple[int, Access, bool], Stream] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self.wide = wide_among(self.nodes)

    @abc.abstractmethod
    def seek(self, stream: Stream, access: Access, strides: list[str]) -> str:
        """The column of pointers that a stream starts from, given its rows' strides."""

    @abc.abstractmethod
    def reach(self, stream: Stream, access: Access, tile: Tile) -> tuple[str, str | None]:
        """The tile's pointers, and its mask if it needs one."""

    def reduced(self, node: Node, tile: Tile) -> str:
        raise NotImplementedError

    def is_reused(self, access: Access) -> bool:
        """Whether to keep it in the cache, for the programs that follow."""
        return False

    def most_lanes(self, access: Access) -> int:
        """Neighbouring columns that one access may take, if memory allows."""
        return access.columns[-1][0]

    def kernel(self, block: int, warps: int, programs: Any, **more: Any) -> Kernel:
        options = self.tuning.options(warps)
        if any(node.kind == "load" and node.inputs for node in self.nodes):
            options |= {"debug": True, "sanitize_overflow": False}  # or assertions are dropped
        parameters = sorted(self._parameters.values(), key=lambda each: each.kind != "tensor")
        constants = f"BLOCK: tl.constexpr = {block}", f'GUARD: tl.constexpr = "{self.tuning.guard}"'
        lines = *constants, *self.head, *self.lines
        return Kernel(self._name(), self.body, tuple(parameters), lines, programs, options, **more)

    def _name(self) -> str:
        uses = sorted(uses_in(self.nodes), key=lambda use: use.step)
        names = [node.detail.name for node in self.nodes if node.kind == "load" and node.inputs]
        names += [use.name for use in uses if use.name not in ("to", "full")]
        names = names or [store.name.strip("_").removeprefix("to_") for store in self.body.stores]
        return "_".join([*dict.fromkeys(names)][:_MOST_NAMED])

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem] - 1}"

    def say(self, line: str) -> None:
        self.lines.append(self.indent + line)

    @contextlib.contextmanager
    def block(self, heading: str) -> Iterator[None]:
        """A loop or a branch, whose variables are not known after it."""
        self.say(heading)
        outside = dict(self.known), self.indent
        self.indent += "    "
        yield
        self.known, self.indent = outside

    def is_recording(self) -> str:
        return self.parameter(
            "record", "record", "int32", lambda on: int(on.statistics is not None)
        )

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """A wrong order rarely shows in 16-bit results, so the gate asks for ``statistics`` too."""
        self.parameter(
            "statistics",
            "statistics",
            "tensor",
            lambda on: Pointer(on.statistics, 0, torch.float32),
        )
        return self.block(f"if {self.is_recording()} != 0:  # only while it is checked")

    def let(self, stem: str, expression: str) -> str:
        name = self.fresh(stem)
        self.say(f"{name} = {expression}")
        return name

    def parameter(
        self, key: Hashable, name: str, kind: str, value: Callable[[Binding], Any]
    ) -> str:
        """Its name. One that ends in an underscore is numbered."""
        if key not in self._parameters:
            name = self.fresh(name[:-1]) if name.endswith("_") else name
            self._parameters[key] = Parameter(name, kind, value)
        return self._parameters[key].name

    def place(self, shape: Callable[[Binding], Shape] = lambda on: on.rows, **inner: Any) -> str:
        """The line that finds ``index`` along the body's axes, and then along these."""
        sizes = {
            f"size_{axis}": lambda on, axis=axis: shape(on)[axis]
            for axis in range(1, len(self.body.rows))
        } | inner
        for name, size in sizes.items():
            self.parameter(name, name, "int32", size)
            self.parameter((name, -1), f"per_{name}", "int64", lambda on, f=size: inverse(f(on)))  # type: ignore[misc]
        return f"place = unravel(index, {listed([*sizes])}, {listed([f'per_{n}' for n in sizes])})"

    def stream(self, buffer: int, access: Access, dtype: torch.dtype, *, is_store: bool) -> Stream:
        key = buffer, access, is_store
        if key in self._streams:
            return self._streams[key]

        def placed(on: Binding) -> Access:
            return on.place(buffer, access, is_store=is_store)[1]

        def pointer(on: Binding) -> Pointer:
            where, moved = on.place(buffer, access, is_store=is_store)
            return Pointer(where, moved.offset * dtype.itemsize, dtype)

        vector = self._vector(buffer, access, dtype)
        name = self.parameter(key, "out_" if is_store else "in_", "tensor", pointer)
        stream = self._streams[key] = Stream(name, vector, placed)
        strides = [
            self.parameter(
                (buffer, access.rows, vector, axis),  # slices of one tensor share theirs
                f"{name}_stride_{axis}",
                "int32",
                lambda on, axis=axis: placed(on).rows[axis] // vector,  # type: ignore[misc]
            )
            for axis in range(len(access.rows))
        ]
        self.head.append(f"{name} = {self.seek(stream, access, strides)}")
        return stream

    def _vector(self, buffer: int, access: Access, dtype: torch.dtype) -> int:
        lanes, strides = self.run_of(access)
        loads = (node for node in self.nodes if (node.buffer, node.place) == (buffer, access))
        most = min(WIDEST_ACCESS, self._alignment(buffer, access.offset, dtype)) // dtype.itemsize
        return math.gcd(most, lanes, *strides, *(n.detail.stride for n in loads if n.inputs))

    def run_of(self, access: Access) -> tuple[int, Shape]:
        """The neighbouring elements that one access may take, and the strides between such runs."""
        if not access.columns or access.columns[-1][1] != 1:
            return 1, ()
        return self.most_lanes(access), (*access.rows, *(step for _, step in access.columns[:-1]))

    def column_stride(self, stream: Stream, axis: int) -> str:
        """In the stream's vectors."""
        return self.parameter(
            (stream.name, axis),
            f"{stream.name}_step_{axis}",
            "int32",
            lambda on: stream.placed(on).columns[axis][1] // stream.vector,
        )

    def value(self, node: Node, tile: Tile) -> str:
        key = node, node in self.wide and tile
        if key not in self.known:
            self.known[key] = self._spelled(node, tile)
        return self.known[key]

    def full(self, node: Node, tile: Tile) -> str:
        """Its value in the whole shape of the tile."""
        value = self.value(node, tile)
        return value if node in self.wide else f"tl.broadcast_to({value}, (BLOCK, {tile.length}))"

    def _spelled(self, node: Node, tile: Tile) -> str:
        match node.kind:
            case "load":
                return self._loaded(node, tile, widened=True)
            case "apply":
                inputs = [self.value(each, tile) for each in node.inputs]
                return self.applied(
                    node.detail, dict(zip(node.detail.operands, inputs, strict=True))
                )
            case "join":
                even, odd = (self.full(each, tile.scaled(0.5)) for each in node.inputs)
                return self.let("pairs", f"interleaved({even}, {odd})")
            case "part":
                return self._part(node, tile)
        return self.reduced(node, tile)

    def _part(self, node: Node, tile: Tile) -> str:
        is_paired = node.detail in ("even", "odd")
        whole, sides = self.value(node.inputs[0], tile.scaled(2)), ("first", "second")
        sides = ("even", "odd") if is_paired else sides
        if (whole, node.detail) not in self.known:
            names = [*map(self.fresh, sides)]
            self.say(f"{', '.join(names)} = {'pairs' if is_paired else 'halves'}({whole})")
            self.known.update(
                {(whole, side): name for side, name in zip(sides, names, strict=True)}
            )
        return self.known[whole, node.detail]

    def _loaded(self, node: Node, tile: Tile, *, widened: bool) -> str:
        stream = self.stream(node.buffer, node.place, node.dtype, is_store=False)
        pointers, mask = self.reach(stream, node.place, tile)
        if node.inputs:
            (index, valid), gather = self._index(node, tile), node.detail
            stride = self.parameter(
                (node, "jump"),
                "jump_",
                "int64",
                lambda on: on.gather(gather).stride // stream.vector,
            )
            pointers += f" + {index} * {stride} * {stream.vector}"
            mask = f"({mask}) & {valid}" if mask else valid
        is_float = node.dtype.is_floating_point
        rest = f", {mask}{'' if is_float else ', other=0'}" if mask else ""  # a valid index
        rest += ', eviction_policy="evict_last"' * (self.is_reused(node.place) and not node.inputs)
        widening = ".to(tl.float32)" * (widened and is_float and node.dtype != torch.float32)
        return self.let("x", f"tl.load({pointers}{rest}){widening}")

    def _index(self, load: Node, tile: Tile) -> tuple[str, str]:
        """A gathered load's index, and whether that is in range."""
        index, gather = self.value(load.inputs[0], tile), load.detail
        key = load.inputs[0], gather._replace(stride=0)
        if (index, key) not in self.known:
            bound = self.parameter(key, "bound_", "int64", lambda on: on.gather(gather).bound)
            at = index
            if gather.wraps:
                at = self.let("wrapped", f"tl.where({index} < 0, {index} + {bound}, {index})")
            valid = self.let("valid", f"({at} >= 0) & ({at} < {bound})")
            self.say(f'tl.device_assert({valid}, "index out of range in self")')
            self.known[index, key], self.known[index, key, "valid"] = at, valid
        return self.known[index, key], self.known[index, key, "valid"]

    def number(self, use: Use, name: str) -> str:
        """An argument, in the dtype that the use computes in."""
        is_float, is_bool = use.common.is_floating_point, use.common == torch.bool
        convert = float if is_float else (lambda value: int(bool(value))) if is_bool else int
        text = self.parameter(
            (use, name),
            f"{name}_",
            "float32" if is_float else "int64",
            lambda on: convert(use.number(name, on.changes(use))),
        )
        if not is_float:
            return f"({text} != 0)" if is_bool else f"{text}.to({triton_type(use.common)})"
        compares = isinstance(use.row, Primitive) and use.row.kind == "compares"
        return self.rounded(text, use.common) if compares else text

    def rounded(self, expression: str, dtype: torch.dtype) -> str:
        if dtype.is_floating_point and (dtype != torch.float32 or self.tuning.guard == "bits"):
            return f"rounded({expression}, {triton_type(dtype)}, GUARD)"
        return expression

    def formula(self, use: Use, given: dict[str, str]) -> str:
        """The use's formula, with ``given`` variables and its own numbers in place of the names."""
        given = {**given, "dtype": triton_type(use.common), "result": triton_type(use.dtype)}
        names = {name: given.get(name) or self.number(use, name) for name in names_in(use.formula)}
        return use.formula.format(**names)

    def applied(self, use: Use, given: dict[str, str]) -> str:
        if use.formula == TABLE:
            pointer = Pointer(use.table, 0, use.dtype)
            table = self.parameter(use, f"{use.name}_table_", "tensor", lambda on: pointer)
            return self.let(use.name, f"looked_up({table}, {given[use.operands[0]]})")
        expression = self.formula(use, given)
        if not (isinstance(use.row, Primitive) and use.row.kind == "exact"):
            expression = self.rounded(expression, use.dtype)
        return expression if expression in given.values() else self.let(use.name, expression)

    def stored(self, store: Store, tile: Tile) -> str:
        """Computes a store's tile, and returns the line that stores it."""
        node = store.value
        if node.kind == "load" and (node, tile) not in self.known:  # a copy need not be widened
            value = self._loaded(node, tile, widened=False)
        else:
            value = self.value(node, tile)
        stream = self.stream(store.buffer, store.access, node.dtype, is_store=True)
        pointers, mask = self.reach(stream, store.access, tile)
        return f"tl.store({pointers}, {value}{f', {mask}' if mask else ''})"

    def store_all(self, lines: list[str]) -> None:
        """No load can move above a store that might alias it, so the stores come together, last."""
        if self.body.is_in_place:
            self.say("tl.debug_barrier()  # other threads may still be loading these elements")
        for line in lines:
            self.say(line)
