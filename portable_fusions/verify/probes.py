"""Holds a generated kernel's very binary to eager, on data that is made from its body.

Each of its loads gets memory of its own, whatever the live call's size, and the reference is the
body's expressions, run op by op in eager. So this checks arithmetic and order. The first live call
checks the addresses.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from portable_fusions.compiler.arranging import Access
from portable_fusions.compiler.kernel import Binding, Kernel
from portable_fusions.compiler.nodes import Gather, Node, Use, below, names_in
from portable_fusions.compiler.primitives import DERIVED
from portable_fusions.device import Device
from portable_fusions.kernels.orders import ANY_ROWS
from portable_fusions.spec import HALF_DTYPES, Shape
from portable_fusions.verify import bits, gate
from portable_fusions.verify.samples import Samples

ELEMENTS = 2**16  # of each kind of data
MOST_ROUNDS = 12  # of numbers, for a primitive that is checked alone
_COLUMNS = 1024  # of a body without reductions
_NARROWEST = 64  # what a body without columns counts as, since each of its rows is padded
_FEWEST_ROWS, _MOST_ROWS = 16, 64  # of each kind
_MANY_ROWS = 256  # more than any eager reduction gives to one block
_BOUND = 8  # of indices
_NUMBERS = 0.3, 1.7, 3.0, 49.0, 0.77, 0.1, 1.9, 6.1, 0.013, 2.3, 0.59  # in place of the user's
_SUBNORMALS = 2.0**-130, -(2.0**-20)  # of bf16 and fp32, and of fp16

Make = Callable[[Samples, int, int], torch.Tensor]


class WrongOrder(gate.Mismatch):
    def __init__(self, use: Use, message: str) -> None:
        super().__init__(message)
        self.use = use


def _every_value(make: Samples, rows: int, width: int) -> torch.Tensor:
    values = make.every_value()
    if rows * width >= values.numel():
        return make.refolded(values.repeat(-(-rows * width // values.numel()), 1), width)
    return make.drawn(values, rows, width)


def _normal(**options: float) -> Make:
    return lambda make, rows, width: make.normal(rows, width, **options)


def _specials(make: Samples, rows: int, width: int) -> torch.Tensor:
    return make.drawn(make.specials(), rows, width)


def _among(*values: float) -> Make:
    return lambda make, rows, width: make.among([*values], rows, width)


# Kinds of data. Each has what a reduction reads, and then what the other loads take in turn.
KINDS: tuple[tuple[Make, ...], ...] = (
    (_normal(), _normal(std=2.0)),
    (_normal(mean=40.0), _every_value, _normal()),
    (Samples.heavy_tailed, _normal(), _every_value),
    (Samples.near_one, Samples.near_one),
    (Samples.swamped_rows, _specials),
    (Samples.edge_rows, _normal()),
    (_among(0.0, -0.0, -1.0), _among(0.0, -0.0, 1.0, -1.0, *_SUBNORMALS)),
)


def check(kernel: Kernel, where: Device, tables: Mapping[Hashable, Any], **how: Any) -> int:
    """The number of values compared. Raises :class:`gate.KernelFault`."""
    with torch.autocast(where.handle.type, enabled=False), torch.autocast("cpu", enabled=False):
        probe = _TileProbe if kernel.body.is_tiled else _Probe
        return probe(kernel, where, tables, **how).check()


class _Probe(Binding):
    """A kernel that is checked ``alone`` meets every 16-bit value, and many numbers."""

    def __init__(
        self,
        kernel: Kernel,
        where: Device,
        tables: Mapping[Hashable, Any],
        *,
        is_twin: bool = False,
        alone: bool = False,
    ) -> None:
        self._kernel, self._where, self._tables, self._is_twin = kernel, where, tables, is_twin
        body = kernel.body
        self._nodes, self._round = body.nodes, 0
        self._loads = loads = [node for node in self._nodes if node.kind == "load"]
        reductions = [node for node in self._nodes if node.kind == "reduce"]
        self._reduced = set(below(node.inputs[0] for node in reductions))
        weights = below(each for node in reductions for each in node.inputs[1:])
        self._same_in_each_row = {(n.buffer, n.place.rows) for n in weights if n.kind == "load"}
        self._indices = {  # each with whether it may be negative
            (each.buffer, each.place): node.detail.wraps
            for node in sorted(loads, key=lambda n: not (n.inputs and n.detail.wraps))
            for each in below(node.inputs)
            if each.kind == "load"
        }

        widths = [self._laid_out(node.place, 0).width for node in loads]
        widths += [self._laid_out(store.access, 0).width for store in body.stores]
        self._pitch = -(-max(widths) // 16) * 16 + 16
        width = max([node.detail.order.width for node in reductions] or [*widths, _NARROWEST])
        width = width if reductions else min(width, _COLUMNS)
        each = (2**16 if alone else ELEMENTS) // width
        self._each = min(max(each, _FEWEST_ROWS), _MOST_ROWS) if reductions else each
        self._rounds = 1
        if any(map(self._varied, kernel.uses)) or reductions or is_twin:
            self._rounds = MOST_ROUNDS if alone and not reductions else 2
        self.statistics = "statistics" if kernel.recorded else None

    def _laid_out(self, access: Access, pitch: int) -> Access:
        """With dense columns, and rows this far apart."""
        if not self._kernel.body.reduces:
            columns = tuple((_COLUMNS << access.paired, 1) for _ in access.columns)
        else:
            sizes = [size for size, _ in access.columns]
            columns = tuple(
                (size, math.prod(sizes[axis + 1 :]) * bool(stride))
                for axis, (size, stride) in enumerate(access.columns)
            )
        rows = tuple(
            pitch * math.prod(self.rows[a + 1 :]) for a in range(len(access.rows)) if pitch
        )
        return Access(0, rows or (0,) * len(access.rows), columns, access.paired)

    def place(self, buffer: int, access: Access, *, is_store: bool) -> tuple[Hashable, Access]:
        is_repeated = (buffer, access.rows) in self._same_in_each_row
        return (buffer, access, is_store), self._laid_out(access, 0 if is_repeated else self._pitch)

    def gather(self, gather: Gather) -> Gather:
        return gather._replace(stride=self._pitch, bound=_BOUND)

    def _varied(self, use: Use) -> list[str]:
        """Its numbers that are arguments of the binary, and so may be anything later."""
        names = (DERIVED.get(name, (name,))[0] for name in names_in(use.formula))
        return [
            name
            for name in names
            if name in use.options and use.common.is_floating_point and name != "dtype"
        ]

    def changes(self, use: Use) -> Mapping[str, Any]:
        if use.order:
            rows = use.order.rows  # a guess at eager's order may hold for only some, so both ends
            if self._round:
                return {"rows": rows[0], **({"eps": 0.0} if "eps" in use.options else {})}
            return {"rows": min(max(_MANY_ROWS, rows[0]), rows[-1])}
        turn = self._round + self._kernel.uses.index(use)
        names = self._varied(use) if self._round else []
        return {name: _NUMBERS[(turn + i) % len(_NUMBERS)] for i, name in enumerate(names)}

    def check(self) -> int:
        data = {(n.buffer, n.place, False): self._data(n, i) for i, n in enumerate(self._loads)}
        self.rows = self._rows([*data.values()])
        self._memory: dict[Hashable, torch.Tensor] = {**self._tables}
        self._memory.update(data.items())
        compared = 0
        for turn in range(self._rounds):
            self._round = turn
            compared += self._compare()
        return compared

    def _rows(self, data: list[torch.Tensor]) -> Shape:
        count = min(map(len, data), default=self._each + _BOUND) - _BOUND
        return 2, *[1] * (len(self._kernel.body.rows) - 2), count // 2

    def _data(self, load: Node, position: int) -> torch.Tensor:
        """Rows of every kind, and spare ones for an index to reach."""
        make = Samples(load.dtype, position, self._where.handle)
        width = self._laid_out(load.place, 0).width
        kinds = []
        for reduced, *others in KINDS:
            rows = (
                max(48, self._each)
                if reduced is Samples.edge_rows and self._reduced
                else self._each
            )
            kind = (
                reduced if load in self._reduced and width > 1 else others[position % len(others)]
            )
            kinds.append(self._values(load, make, kind, rows, width)[:rows])
        values = torch.cat([*kinds, kinds[0][:1].expand(_BOUND, -1)])
        if (load.buffer, load.place.rows) in self._same_in_each_row:
            # Only this row of a weight is read. An infinity in it would blind a later reduction.
            values[0, 3::4] = kinds[-1][0, 3::4]
        return torch.nn.functional.pad(values, (0, self._pitch - width))

    def _values(self, load: Node, make: Samples, kind: Make, *shape: int) -> torch.Tensor:
        if load.dtype.is_floating_point:
            return kind(make, *shape)
        if (load.buffer, load.place) in self._indices:
            return make.integers(-_BOUND * self._indices[load.buffer, load.place], _BOUND, *shape)
        if load.dtype == torch.bool:
            return make.integers(0, 2, *shape)
        info = torch.iinfo(load.dtype)
        if kind in (_specials, Samples.edge_rows):
            above_tie = (info.max // 2 + 1) * 257 // 256 + 1  # in bf16, and a tie by way of fp32
            edges = info.min, info.max, info.max - 1, info.min // 2, above_tie
            return make.among([0, 1, *edges], *shape)
        bounds = (info.min, info.max) if kind is _every_value else (max(info.min, -9), 10)
        return make.integers(*bounds, *shape)

    def _view(self, key: Hashable, access: Access, offset: int = 0) -> torch.Tensor:
        axes = *zip(self.rows, access.rows, strict=True), *(access.columns or [(1, 1)])
        sizes, strides = zip(*axes, strict=True)
        return self._memory[key].as_strided(sizes, strides, offset)

    def _tile(self, key: Hashable, access: Access, offset: int = 0) -> torch.Tensor:
        """An access's elements, with a row for each of the body's."""
        return self._view(key, access, offset).reshape(math.prod(self.rows), -1)

    def _compare(self) -> int:
        kernel, count = self._kernel, math.prod(self.rows)
        values: dict[Node, torch.Tensor] = {}
        statistics: dict[Node, torch.Tensor] = {}
        for node in self._nodes:
            values[node] = self._expected(node, [values[each] for each in node.inputs], statistics)

        statistics |= {n: values[n].expand(count, 1) for n in kernel.recorded if n.kind == "apply"}
        results = []
        for store in kernel.body.stores:
            key, access = self.place(*store[:2], is_store=True)
            expected = values[store.value].expand(count, access.width)
            self._memory[key] = expected.new_empty(count, self._pitch)
            ours = self._view(key, access)
            results.append(
                (bits.spoiled(expected.reshape(ours.shape), ours), expected.reshape(ours.shape))
            )
        if kernel.recorded:
            expected = torch.cat([statistics[node] for node in kernel.recorded], 1)
            self._memory[self.statistics] = bits.spoiled(expected, torch.empty_like(expected))

        launch = kernel.launch(self)
        if self._is_twin:  # the other set of operands gets no programs
            pair = launch, dataclasses.replace(launch, programs=0)
            launch = kernel.twins(*pair[:: -1 if self._round else 1])
        gate.run(self._where, launch, self._memory)

        compared, start = 0, 0
        for node in kernel.recorded:
            expected = statistics[node]
            ours = self._memory[self.statistics][:, start : start + expected.shape[1]]
            start += expected.shape[1]
            try:
                compared += gate.compare([(ours, expected)], "probe statistics")
            except gate.Mismatch as fault:
                if node.kind != "reduce":
                    raise
                raise WrongOrder(node.detail, str(fault)) from None
        return compared + gate.compare(results, "probe outputs")

    def _expected(
        self, node: Node, inputs: list[torch.Tensor], statistics: dict[Node, torch.Tensor]
    ) -> torch.Tensor:
        match node.kind:
            case "load":
                key, access = self.place(node.buffer, node.place, is_store=False)
                if not inputs:
                    return self._tile(key, access).contiguous()
                jump = self.gather(node.detail).stride
                tiles = [self._tile(key, access, index * jump) for index in range(_BOUND)]
                pick = functools.partial(_picked, inputs[0] % _BOUND)
                return functools.reduce(pick, enumerate(tiles), tiles[0])
            case "part":
                half = inputs[0].shape[1] // 2
                parts = {"even": slice(0, None, 2), "odd": slice(1, None, 2)}
                parts |= {"first": slice(half), "second": slice(half, None)}
                return inputs[0][:, parts[node.detail]].contiguous()
            case "join":
                return self._joined(node, inputs)
            case "reduce":
                result, statistics[node] = self._reduction(node.detail, inputs)
                return result
        use = node.detail
        options = {**use.options, **self.changes(use)}
        if not inputs:
            return torch.full((1, 1), options["value"], dtype=use.dtype, device=self._where.handle)
        return use.eager(**dict(zip(use.operands, inputs, strict=True)), **options)  # type: ignore[no-any-return]

    def _joined(self, node: Node, inputs: list[torch.Tensor]) -> torch.Tensor:
        access = next(store.access for store in self._kernel.body.stores if store.value is node)
        shape = math.prod(self.rows), self._laid_out(access, 0).width // 2
        return torch.stack([each.expand(shape) for each in inputs], -1).flatten(1)

    def _reduction(self, use: Use, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Its result and its fp32 statistics, from calls that sum as the live one does."""
        order = use.order
        assert order is not None
        options, count = {**use.options, **self.changes(use)}, math.prod(self.rows)
        size, (rows, *weights) = (
            options.pop("rows"),
            (x.expand(-1, order.width) for x in inputs),
        )
        if order.rows == ANY_ROWS:
            size = count
        given = dict(zip(use.operands[1:], (each[0].contiguous() for each in weights), strict=True))
        rows = rows.expand(count, -1)[
            torch.arange(-(-count // size) * size, device=rows.device) % count
        ]

        def reduced(chunk: torch.Tensor) -> Iterator[torch.Tensor]:
            chunk = _strided(chunk, order.together) if order.is_strided else chunk
            eager = functools.partial(use.eager, **{use.operands[0]: chunk}, **given)
            found = eager(**options)
            if isinstance(found, tuple):
                yield from (found[0], torch.cat(found[1:], 1).float())
            elif "dtype" in options and found.dtype in HALF_DTYPES:
                yield from (found, eager(**{**options, "dtype": torch.float32}))
            else:
                yield from (found, found.float())

        results, statistics = zip(*map(reduced, rows.split(size)), strict=True)
        return torch.cat(results)[:count], torch.cat(statistics)[:count]


class _TileProbe(_Probe):
    """Each kind of data fills whole tiles. A load that is broadcast, or that runs along the tile's
    columns, still does so: the binary counts on it."""

    def __init__(self, kernel: Kernel, *given: Any, **how: Any) -> None:
        super().__init__(kernel, *given, **how)
        height, breadth = kernel.body.rows[-2:]
        self._height, self._breadth, self._each = min(height, 2), 24 if breadth > 1 else 1, 48
        self._jump = self._breadth * self._pitch

    def _rows(self, data: list[torch.Tensor]) -> Shape:
        tiles = len(KINDS) * self._each // (self._height * self._breadth)
        return tiles, *[1] * (len(self._kernel.body.rows) - 3), self._height, self._breadth

    def place(self, buffer: int, access: Access, *, is_store: bool) -> tuple[Hashable, Access]:
        *outer, down, along = access.rows
        tile = self._jump * bool(down), self._pitch if along > 1 else along
        columns = tuple((width, self._breadth if along == 1 else 1) for width, _ in access.columns)
        rows = *[self._height * self._jump] * len(outer), *tile
        return (buffer, access, is_store), Access(0, rows, columns)

    def gather(self, gather: Gather) -> Gather:
        return gather._replace(stride=self._jump, bound=_BOUND)

    def _data(self, load: Node, position: int) -> torch.Tensor:
        values = super()._data(load, position)[:-_BOUND].view(-1, self._breadth, self._pitch)
        values = torch.cat([values, values[:_BOUND]])
        return (values.mT if load.place.rows[-1] == 1 else values).flatten()


def _strided(rows: torch.Tensor, together: int) -> torch.Tensor:
    """A copy, of which an eager thread takes that many rows at once, or else single elements."""
    count, width = rows.shape
    strides = (1, -(-count // 4) * 4 + together) if together else (2 * width, 2)
    return rows.new_empty_strided(rows.shape, strides).copy_(rows)


def _picked(index: torch.Tensor, so_far: torch.Tensor, candidate: tuple[int, torch.Tensor]) -> Any:
    return torch.where(index == candidate[0], candidate[1], so_far)
