"""Expressions: what a kernel computes for one element, from what it loads."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from portable_fusions.backends.registry import TABLE
from portable_fusions.compiler.primitives import DERIVED, Primitive
from portable_fusions.compiler.reductions import Order, Reduction
from portable_fusions.kernels.orders import factor_of_mean


@functools.cache
def names_in(formula: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for _, name, *_ in string.Formatter().parse(formula) if name))


@dataclass(frozen=True, eq=False)
class Use:
    """A primitive as the program's ``step``-th step uses it, in one spelling.

    ``operands`` name its tensors, and ``options`` are eager's other arguments. It computes in
    ``common``. ``question`` is what the gate must settle about this spelling, if anything.
    """

    name: str
    step: int
    row: Primitive | Reduction
    formula: str
    operands: tuple[str, ...]
    options: Mapping[str, Any]
    common: torch.dtype
    dtype: torch.dtype
    eager: Callable[..., Any] = field(repr=False)
    question: Hashable = None
    has_rival: bool = False
    order: Order | None = None
    rows: int = 0  # that eager reduces

    @property
    def table(self) -> Hashable:
        """Its table's place among a launch's buffers, if it has one."""
        return self.question if self.formula == TABLE else None

    @property
    def is_math(self) -> bool:
        """A function from a library or a table, which needs time and registers of its own."""
        return any("lib." in each for each in getattr(self.row, "formulas", ())) or bool(self.table)

    def number(self, name: str, changes: Mapping[str, Any]) -> Any:
        """One that the formula names. A probe may have ``changes`` to the options and the rows."""
        if name == "factor":
            assert self.order is not None
            return factor_of_mean(changes.get("rows", self.rows), self.order.width)
        parameter, derive = DERIVED.get(name, (name, lambda value: value))
        return derive(changes.get(parameter, self.options[parameter]))


class Table(NamedTuple):
    """The question about a function of one 16-bit operand, whose results eager has listed."""

    name: str
    dtype: torch.dtype
    options: str


class Gather(NamedTuple):
    """A load's further ``stride`` for each unit of its index, which must be below ``bound``."""

    name: str
    stride: int
    bound: int

    @property
    def wraps(self) -> bool:
        """Whether a negative index counts from the end."""
        return self.name == "index"


@dataclass(frozen=True, eq=False)
class Node:
    """Equal nodes are one object: see :class:`Nodes`.

    load:    ``place`` in ``buffer``. With a :class:`Gather` as ``detail``, its input is the index.
    apply:   the :class:`Use` in ``detail``, of its inputs.
    reduce:  the same, of whole rows. A norm gives a row, and the others one column.
    select:  the column at ``place`` of a norm's row. Arranging turns it into a part, or nothing.
    part:    the ``"even"``, ``"odd"``, ``"first"`` or ``"second"`` half of its input's columns.
    join:    the columns of its two inputs, in turn.
    """

    kind: Literal["load", "apply", "reduce", "select", "part", "join"]
    dtype: torch.dtype
    inputs: tuple[Node, ...] = ()
    detail: Any = None
    buffer: int = -1
    place: Any = None


class Nodes:
    """Makes each distinct node once, so that a kernel computes it once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Node] = {}
        self._ranks: dict[Node, int] = {}

    def __call__(
        self,
        kind: Any,
        dtype: torch.dtype,
        inputs: tuple[Node, ...] = (),
        detail: Any = None,
        buffer: int = -1,
        place: Any = None,
    ) -> Node:
        key = kind, dtype, inputs, detail, buffer, place
        return self._made.get(key) or self._made.setdefault(key, Node(*key))

    def rank(self, node: Node) -> int:
        """The reductions on the longest way down from it."""
        if node not in self._ranks:
            below = max(map(self.rank, node.inputs), default=0)
            self._ranks[node] = below + (node.kind == "reduce")
        return self._ranks[node]

    def of_use(self, use: Use, *inputs: Node) -> Node:
        return self("reduce" if use.order else "apply", use.dtype, inputs, use)

    def like(self, node: Node, inputs: tuple[Node, ...], place: Any) -> Node:
        return self(node.kind, node.dtype, inputs, node.detail, node.buffer, place)


def below(roots: Iterable[Node], *, into_rows: bool = True) -> list[Node]:
    """These nodes and all that they are made of, each after its inputs.

    Without ``into_rows``, what a reduction reads is left out.
    """
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for each in node.inputs if into_rows or node.kind != "reduce" else ():
                visit(each)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def uses_in(nodes: Iterable[Node]) -> list[Use]:
    return list(dict.fromkeys(node.detail for node in nodes if isinstance(node.detail, Use)))
