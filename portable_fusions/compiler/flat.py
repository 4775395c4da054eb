"""The template without reductions. The work is a flat list of short vectors of columns.

So neither a width nor a length is compiled in. For a transposition, that list is in tiles.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from portable_fusions.compiler.arranging import Access
from portable_fusions.compiler.kernel import Binding, Kernel
from portable_fusions.compiler.nodes import uses_in
from portable_fusions.compiler.writing import Stream, Tile, Writer, listed
from portable_fusions.layout import WIDEST_ACCESS
from portable_fusions.spec import Shape, Unsupported

_HOST_BOUND = 2**21  # elements below which launching takes longer than running
_ADDRESSED = 6  # values' worth of registers, for one that has an address of its own
_TILE, _LOW_TILE = (32, 64), (16, 128)  # rows and columns

Count = Callable[[Binding], int]


def _span(access: Access) -> int:
    return access.width >> access.paired


class FlatWriter(Writer):
    def write(self) -> Kernel:
        stores = self.body.stores
        accesses = [each.access for each in stores] + [each.place for each in self.body.loads]
        has_pairs = any(each.paired for each in accesses)
        itemsize = max(2, *(each.value.dtype.itemsize for each in stores)) << has_pairs
        spans = [_span(each.access) for each in stores]
        self._lanes, self._widest = math.gcd(WIDEST_ACCESS // itemsize, *spans), max(spans)
        widest = stores[spans.index(self._widest)]
        moved = self._lanes * itemsize
        # Two bytes at a time, addressing costs more than fusing saves over eager's flat kernels.
        is_long = self._widest > _HOST_BOUND and not self.body.transposes
        if moved == 2 and is_long and len(uses_in(self.nodes)) < 4:
            raise Unsupported("eager is faster on an odd number of elements")
        # Short accesses need more in flight.
        block = self.tuning.block * min(4, WIDEST_ACCESS // moved)
        # So do those that a table makes wait twice.
        block *= self.tuning.depth if any(use.table for use in uses_in(self.nodes)) else 1

        def columns(on: Binding) -> int:
            return _span(on.place(*widest[:2], is_store=True)[1]) // self._lanes

        block = math.prod(_TILE) // self._lanes if self.body.transposes else block
        count = self._find_tile(columns) if self.body.transposes else self._find_run(columns, block)
        self._skip_unfilled()
        lines = [self.stored(each, Tile(0, self._lanes << each.access.paired)) for each in stores]
        self.store_all(lines)
        runs = [each.vector for (_, access, _), each in self._streams.items() if access.columns]
        values = block * self._lanes * sum(_ADDRESSED if each == 1 else 1 for each in runs)
        warps = self.tuning.warps_for(values, self.tuning.block // self.tuning.lanes)
        return self.kernel(block, warps, count)

    def _skip_unfilled(self) -> None:
        """A lone ``masked_fill_`` of whole rows need not touch the others, as after a softmax."""
        (buffer, access, node, _), *others = self.body.stores
        if others or node.kind != "apply" or node.detail.name != "masked_fill":
            return
        given = dict(zip(node.detail.operands, node.inputs, strict=True))
        kept, mask = given["self"], given["mask"]
        if (kept.buffer, kept.place) != (buffer, access) or kept.inputs or mask in self.wide:
            return

        def is_apart(on: Binding) -> int:  # as a probe's memory is
            places = (on.place(buffer, access, is_store=each) for each in (False, True))
            return int(operator.ne(*places))

        is_filled = self.value(mask, Tile(0, self._lanes))
        apart = self.parameter("apart", "apart", "int32", is_apart)
        self.say(f"inside = inside & ({is_filled} | ({apart} != 0))")

    def _find_run(self, columns: Count, block: int) -> Count:
        """A program's part of the list. Returns the number of programs."""

        def total(on: Binding) -> int:
            return math.prod(on.rows) * columns(on)

        self.parameter("total", "total", "int32", total)
        self.head += [
            "index = vectors(BLOCK, program)",
            "inside = (index < total.to(tl.uint32))[:, None]",
            self.place(columns=columns),
        ]
        return lambda on: -(-total(on) // block)

    def _find_tile(self, columns: Count) -> Count:
        """The same in tiles. A warp takes whole sectors of memory, both down and across."""
        is_low = self.body.rows[-1] <= 16 and math.prod(self.body.rows) * self._widest > 2**18
        height, breadth = _LOW_TILE if is_low else _TILE  # as for a convolution's weight
        across, down = breadth // self._lanes, 2 * self._lanes

        def rows(on: Binding) -> Shape:
            return *on.rows[:-1], -(-on.rows[-1] // height)

        def tiles(on: Binding) -> int:
            return -(-columns(on) // across)

        self.parameter("height", "height", "int32", lambda on: on.rows[-1])
        self.parameter("breadth", "breadth", "int32", columns)
        self.head += [
            "index = vectors(1, program)",
            self.place(rows, tiles=tiles),
            f"place, inside = in_tile(place, height, breadth, BLOCK, {across}, {down})",
        ]
        return lambda on: math.prod(rows(on)) * tiles(on)

    def most_lanes(self, access: Access) -> int:
        return self._lanes << access.paired

    def seek(self, stream: Stream, access: Access, strides: list[str]) -> str:
        if not access.columns:
            return f"seek({stream.name}, {listed(strides)}, place, 1)"
        lanes = self.most_lanes(access)
        at = f"tl.arange(0, {lanes})[None, :]"
        if access.columns[0][1] == 1:
            strides = [*strides, str(lanes // stream.vector)]
        else:
            first = f"place[{len(strides)}].to(tl.int64)[:, None] * {lanes}"
            at = f"({first} + {at}) * {self.column_stride(stream, 0)}"
        return f"seek({stream.name}, {listed(strides)}, place, {stream.vector}) + {at}"

    def reach(self, stream: Stream, access: Access, tile: Tile) -> tuple[str, str | None]:
        span = _span(access)
        if not access.columns or span == self._widest:
            return stream.name, "inside"
        if ("inside", span) not in self.known:
            columns = self.parameter(
                ("columns", span),
                "columns_",
                "int32",
                lambda on: _span(stream.placed(on)) // self._lanes,
            )
            is_within = f"place[{len(self.body.rows)}] < {columns}.to(tl.uint32)"
            self.known["inside", span] = self.let("inside", f"inside & ({is_within})[:, None]")
        return stream.name, self.known["inside", span]
