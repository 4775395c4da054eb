"""The template for reductions across memory, and for those of a broadcast product.

A program takes a tile of results, along the body's last two axes, and steps along the reduced
axis. An operand that is broadcast along a side of the tile is loaded once for that whole side.
With many results, the program does the work of eager's threads one after another. With few, those
threads take the place of the tile's rows.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator

from portable_fusions.compiler import arranging
from portable_fusions.compiler.arranging import Access
from portable_fusions.compiler.kernel import Binding, Kernel
from portable_fusions.compiler.nodes import Node, Use, below
from portable_fusions.compiler.writing import Stream, Tile, Writer, listed
from portable_fusions.spec import Shape

_WHOLE = Tile(0, 1)
_THREADS = 128  # that a tile's size is made for


def _joined(use: Use, first: str, second: str) -> str:
    assert use.order is not None
    if use.name == "amax":
        return f"greater({first}, {second}, {use.order.keeps_last})"
    return f"{first} + {second}"


class TileWriter(Writer):
    def write(self) -> Kernel:
        reductions = [node for node in self.nodes if node.kind == "reduce"]
        threads = max(node.detail.order.tree.threads for node in reductions)
        self._is_abreast = threads > 1 and math.prod(self.body.rows) < arranging.MANY_RESULTS
        self._lanes = lanes = math.gcd(self.body.rows[-1], 8)
        self._results: dict[Node, str] = {}
        self._at: dict[Tile, str] = {}
        rows, columns = self._shape(threads, reductions)

        def blocks(on: Binding) -> tuple[int, ...]:
            return *on.rows[:-2], -(-on.rows[-2] // rows), -(-on.rows[-1] // columns)

        self.parameter("rows", "height", "int32", lambda on: on.rows[-2])
        self.parameter("columns", "breadth", "int32", lambda on: on.rows[-1] // lanes)
        last = len(self.body.rows) - 1
        self._outer = [f"place[{axis}]" for axis in range(last - 1)]
        self.head += [
            f"COLUMNS: tl.constexpr = {columns}",
            "index = vectors(1, program)",
            self.place(blocks),
            f"row = place[{last - 1}].to(tl.int32) * BLOCK + tl.arange(0, BLOCK)",
            "row = tl.minimum(row, height - 1)  # any beyond the last repeat it",
            f"column = (place[{last}].to(tl.int32) * COLUMNS + tl.arange(0, COLUMNS))[None, :]",
            f"inside = column < breadth * {lanes}",
        ]
        for node in reductions:
            total = self._total(node)
            formula = self.formula(node.detail, {"total": total})
            self._results[node] = total if formula == total else self.let("result", formula)
        self.store_all([self.stored(each, _WHOLE) for each in self.body.stores])
        with self.recording():
            self.say(
                f"tile = (index // (size_{last - 1} * size_{last}).to(tl.uint32)).to(tl.int32)"
            )
            self.say(f"slots = (tile * height + row)[:, None] * breadth * {lanes} + column")
            for position, node in enumerate(reductions):
                slots = f"statistics + {len(reductions)} * slots + {position}"
                self.say(f"tl.store({slots}, {self._results[node]}, inside)")
        warps = self.tuning.block // self.tuning.lanes
        return self.kernel(rows, warps, lambda on: math.prod(blocks(on)), recorded=(*reductions,))

    def _shape(self, threads: int, reductions: list[Node]) -> tuple[int, int]:
        """The tile's rows and columns. There are few shapes, since each is a compile."""
        height, breadth = self.body.rows[-2:]
        if self._is_abreast:
            return 1, min(max(4 * _THREADS // threads, 1), 16 if breadth <= 16 else _THREADS)
        # More results to a thread take registers, which pays only if they share loads.
        loads = [node.place for node in below(reductions) if node.kind == "load"]
        shares = all(0 in each.rows[-2:] for each in loads) and len(loads) <= 3
        results = _THREADS * (16 if shares else 8) * self.tuning.depth // 2
        if height == 1 or (height < 16 and breadth >= results // 2):
            return 1, results
        columns = 16 if breadth <= 16 else 64 if self.body.stores[0].access.rows[-1] == 1 else 32
        return results // columns, columns

    def run_of(self, access: Access) -> tuple[int, Shape]:
        strides = *access.rows[:-1], *(stride for _, stride in access.columns)
        return self._lanes if access.rows[-1] == 1 else 1, strides

    def seek(self, stream: Stream, access: Access, strides: list[str]) -> str:
        place = self._outer + ["row"] * bool(access.rows[-2])
        start = f"seek({stream.name}, {listed(strides[: len(place)])}, {listed(place)}, "
        along = {0: "", 1: " + column"}.get(
            access.rows[-1], f" + column.to(tl.int64) * {strides[-1]}"
        )
        return f"{start}{stream.vector}){along}"

    def reach(self, stream: Stream, access: Access, tile: Tile) -> tuple[str, str | None]:
        pointers = stream.name
        if access.columns and access.columns[0][1] == 1 != access.rows[-1]:
            pointers += f" + {self._at[tile]}"
        elif access.columns:
            step = f"{self.column_stride(stream, 0)}.to(tl.int64)"
            pointers += f" + {step} * {self._at[tile]}" + f" * {stream.vector}" * (
                stream.vector > 1
            )
        return pointers, "inside" if access.rows[-1] else None

    def reduced(self, node: Node, tile: Tile) -> str:
        rounded = self.rounded(self._results[node], node.dtype)
        return rounded if rounded.isidentifier() else self.let(node.detail.name, rounded)

    def _total(self, node: Node) -> str:
        use, tree = node.detail, node.detail.order.tree
        parts = below(node.inputs, into_rows=False)
        for each in parts:
            if each not in self.wide:  # the same at each step
                self.value(each, _WHOLE)
        loads = [each.place.rows for each in below(node.inputs) if each.kind == "load"]
        rows = tree.threads if self._is_abreast else "BLOCK" if any(s[-2] for s in loads) else 1
        columns = "COLUMNS" if any(strides[-1] for strides in loads) else 1
        empty = 'float("-inf")' if use.row.method == "maximum" else "0.0"
        start = f"tl.full(({rows}, {columns}), {empty}, tl.float32)"
        if not self._is_abreast:
            return self._folded(node, tree.folds, [], start, empty)
        # Threads get rows in such an order that each fold joins the upper half to the lower.
        bits = [f"(lane >> {bit} & 1) * {far}" for bit, far in enumerate(reversed(tree.folds))]
        is_plain = tree.folds == sorted(tree.folds, reverse=True)
        lane = self.let("lane", f"tl.arange(0, {tree.threads})[:, None]")
        thread = [lane] if is_plain else [each.replace("lane", lane) for each in bits]
        total = self.let("total", f"tl.trans({self._of_thread(node, thread, start, empty)})")
        for _ in tree.folds:
            lower, upper = self.fresh("lower"), self.fresh("upper")
            self.say(f"{lower}, {upper} = halves({total})")
            total = self.let("total", _joined(use, lower, upper))
        return self.let("total", f"tl.trans({total})")

    def _folded(self, node: Node, folds: list[int], thread: list[str], *start: str) -> str:
        """The total of the threads that these folds join, from the one whose number is given."""
        if not folds:
            return self._of_thread(node, thread, *start)
        total, half = self.let("total", start[0]), self.fresh("half")
        with self.block(f"for {half} in range(2):"):
            part = self._folded(node, folds[:-1], [*thread, f"{half} * {folds[-1]}"], *start)
            self.say(f"{total} = {_joined(node.detail, total, part)}")
        return total

    def _of_thread(self, node: Node, thread: list[str], start: str, empty: str) -> str:
        """Its accumulators take a slot of each vector, or else elements in turn."""
        use, order = node.detail, node.detail.order
        threads, vector = order.tree.threads, order.tree.vector
        slots = range(vector) if vector > 1 else range(0, 4 * threads, threads)
        first = " + ".join(thread) if vector == 1 else f"({' + '.join(thread)}) * {vector}"
        step = f"step + {self.let('first', first)}" if thread else "step"
        width, length = order.width, threads * len(slots)
        if order.is_strided:  # often a length
            width = self.parameter((node, "width"), "width_", "int32", lambda on: order.width)
        sums = [self.let("sums", start) for _ in slots]
        with self.block(f"for step in range(0, {width}, {length}):"), self._asserting_last():
            for slot, total in zip(slots, sums, strict=True):
                at, tile = self.let("at", f"{step} + {slot}"), Tile(slot, 0)
                overhangs = order.width % length
                self._at[tile] = (
                    self.let("at", f"tl.minimum({at}, {width} - 1)") if overhangs else at
                )
                x = self.value(node.inputs[0], tile)
                x = self.let("x", f"tl.where({at} < {width}, {x}, {empty})") if overhangs else x
                square = f"tl.fma({x}, {x}, {total})" * (use.row.method == "squares")
                self.say(f"{total} = {square or _joined(use, total, x)}")
        return self.let("total", functools.reduce(functools.partial(_joined, use), sums))

    @contextlib.contextmanager
    def _asserting_last(self) -> Iterator[None]:
        """No load can start before an assertion above it has passed."""
        start = len(self.lines)
        yield
        self.lines[start:] = sorted(self.lines[start:], key=lambda line: "device_assert" in line)
