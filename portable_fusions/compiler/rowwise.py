"""The template with reductions. A program takes one long row, or many short ones.

Widths are compiled in, since eager's order of summation depends on them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from portable_fusions.compiler.arranging import NARROW, Access, Store
from portable_fusions.compiler.kernel import Kernel
from portable_fusions.compiler.nodes import Node, below, uses_in
from portable_fusions.compiler.reductions import WIDEST_TILE, Order
from portable_fusions.compiler.writing import Stream, Tile, Writer, listed
from portable_fusions.spec import Unsupported

_MOST_STEPS_HELD = 12  # of a norm's row, in registers. A wider one is read again, from the cache


def _padded(width: int) -> int:
    return max(4, 1 << (width - 1).bit_length())


def _takes_steps(node: Node) -> bool:
    """Whether a program's threads stand for eager's, and walk the row as those do."""
    method, order = node.detail.row.method, node.detail.order
    is_long = method == "moments" and not 4 < order.width <= NARROW
    return bool(is_long or (order.norm and order.width > 4 * order.threads))


def _threads(node: Node) -> int:
    """Those of eager's LayerNorm that a tile has."""
    order = node.detail.order
    return int(order.threads if _takes_steps(node) else _padded(order.width) // 4)


def _is_read_twice(node: Node) -> bool:
    """A long sum is read by as many threads as eager has accumulators, apart from the tile."""
    method, order = node.detail.row.method, node.detail.order
    return bool(method in ("sum", "squares") and order.tree and order.width > NARROW)


class RowWriter(Writer):
    def write(self) -> Kernel:
        reductions = [node for node in self.nodes if node.kind == "reduce"]
        self._statistics: dict[Node, dict[str, str]] = {}
        self._stepping: Order | None = next(
            (node.detail.order for node in reductions if _takes_steps(node)), None
        )
        self._widest = max(node.detail.order.width for node in reductions)
        reads_twice = [node.detail.order for node in reductions if _is_read_twice(node)]
        self._block, warps, is_held = self._shape(reads_twice)
        if self.body.is_in_place and not is_held:
            raise Unsupported(f"width {self._widest} is too large to overwrite")

        self.parameter("total", "total", "int32", lambda on: math.prod(on.rows))
        self.head += "index = rows(BLOCK, program, total)", self.place()
        stores = self.body.stores
        if is_held and self._stepping and not self.body.is_in_place:  # which frees registers
            early = [
                each for each in stores if all(n.kind != "reduce" for n in below([each.value]))
            ]
            self._store(early)
            stores = [each for each in stores if each not in early]
        if is_held and reads_twice:
            self._load_ahead(stores)
        for node in reductions:
            self._statistics[node] = self._statistics_of(node)
        if is_held:
            self._store(stores)
        else:
            self._store_in_loops(stores, warps)
        recorded = self._recorded(reductions)
        self._record(recorded)
        block = self._block
        return self.kernel(
            block, warps, lambda on: -(-math.prod(on.rows) // block), recorded=recorded
        )

    def _shape(self, reads_twice: list[Order]) -> tuple[int, int, bool]:
        """A program's rows and warps, and whether it can hold them in registers."""
        tuning = self.tuning
        if self._stepping:
            threads = self._stepping.threads
            itemsize = max((node.dtype.itemsize for node in self.body.loads), default=2)
            room = tuning.held_bytes // (
                2 if any(use.is_math for use in uses_in(self.nodes)) else 1
            )
            steps = min(_MOST_STEPS_HELD, room // (4 * itemsize))
            return tuning.rows, threads // tuning.lanes or 1, self._widest <= 4 * threads * steps
        elements, padded = 8 * tuning.block * tuning.depth, _padded(min(self._widest, WIDEST_TILE))
        rows = tuning.rows if reads_twice else max(1, elements // padded)
        summing = [order.tree.threads for order in reads_twice if order.tree]
        if summing and not any(store.access.columns for store in self.body.stores):
            return rows, max(summing) // tuning.lanes or 1, self._widest <= WIDEST_TILE
        # Eager gives each of many rows one warp. Fewer of ours then stand idle during its sum.
        if any(threads <= tuning.lanes for threads in summing):
            elements *= 2
        values = rows * padded * self._count_rows()
        warps = tuning.warps_for(values, tuning.warps * max(1, padded // elements))
        may_loop = reads_twice and not self.body.is_in_place
        is_held = self._widest <= WIDEST_TILE and (tuning.can_hold(values, warps) or not may_loop)
        return rows, warps, is_held

    def _count_rows(self) -> int:
        """Those that are loaded or stored."""
        places = (
            *(x.place for x in self.nodes if x.kind == "load"),
            *(x.access for x in self.body.stores),
        )
        return sum(bool(each.columns) for each in places)

    def _spans(self, order: Order) -> list[Tile]:
        """A row in tiles of several steps, and what is left in smaller powers of two.

        Triton's compile time grows with the cube of the accesses that are unrolled.
        """
        step, tiles, start = 4 * order.threads, [], 0
        while start < order.width:
            left = -(-(order.width - start) // step)
            length = step * min(self.tuning.span, 1 << left.bit_length() - 1)
            tiles.append(Tile(start, length))
            start += length
        return tiles

    def _tiles(self, width: int) -> list[Tile]:
        if self._stepping and self._stepping.width in (width, 2 * width):
            return [
                each.scaled(width / self._stepping.width) for each in self._spans(self._stepping)
            ]
        return [
            Tile(0, 1 << (width - 1).bit_length() if 2 * width == self._widest else _padded(width))
        ]

    def _store(self, stores: list[Store]) -> None:
        if stores:
            tiles = ((each, tile) for each in stores for tile in self._tiles(each.access.width))
            self.store_all([self.stored(*each) for each in tiles])

    def _store_in_loops(self, stores: list[Store], warps: int) -> None:
        length = 4 * self._stepping.threads if self._stepping else WIDEST_TILE
        per_column = 2 * self._count_rows()
        while not self._stepping and not self.tuning.can_hold(length * per_column, warps):
            length //= 2
        for width in dict.fromkeys(each.access.width for each in stores):
            alike = [each for each in stores if each.access.width == width]
            if width <= NARROW:
                self._store(alike)
                continue
            with self._loop(width, length) as tile:
                self.store_all([self.stored(each, tile) for each in alike])

    def _load_ahead(self, stores: list[Store]) -> None:
        """So that the sum finds the row in the cache, and nothing waits for memory after it."""
        for store in stores:
            for node in below([store.value], into_rows=False):
                if node.kind == "load" and node.place.width == store.access.width:
                    for tile in self._tiles(store.access.width):
                        self.value(node, tile)

    @contextlib.contextmanager
    def _loop(self, width: int, length: int) -> Iterator[Tile]:
        with self.block(f"for step in range({-(-width // length)}):"):
            yield Tile(None, length)

    def _at(self, tile: Tile) -> str:
        if ("at", tile) not in self.known:
            at = f"tl.arange({tile.start}, {(tile.start or 0) + tile.length})[None, :]"
            if tile.start is None:
                at = f"step * {tile.length} + tl.arange(0, {tile.length})[None, :]"
            elif self._stepping and tile.length >= 4 * self._stepping.threads:
                at = f"span({tile.start}, {tile.length})"
            self.known["at", tile] = self.let("at", at)
        return self.known["at", tile]

    def _mask(self, tile: Tile, width: int) -> str | None:
        overhangs = width % tile.length if tile.start is None else tile.start + tile.length > width
        return f"{self._at(tile)} < {width}" if overhangs else None

    def seek(self, stream: Stream, access: Access, strides: list[str]) -> str:
        return f"seek({stream.name}, {listed(strides)}, place, {stream.vector})"

    def is_reused(self, access: Access) -> bool:
        """A weight that is loaded after the statistics, when nothing else hides the wait."""
        return bool(self._statistics and access.columns and not access.rows[-1])

    def reach(self, stream: Stream, access: Access, tile: Tile) -> tuple[str, str | None]:
        terms, inner = [stream.name], access.width
        for axis, (size, stride) in enumerate(access.columns):
            inner //= size
            if stride == 1 and size == access.width and tile.start is None:  # a constant each step
                terms += f"tl.arange(0, {tile.length})[None, :]", f"step * {tile.length}"
                break
            at = self._at(tile) + f" // {inner}" * (inner > 1) + f" % {size}" * (axis > 0)
            if stride == 1 and inner == 1:
                terms.append(at)
            elif stride:
                step = f"{self.column_stride(stream, axis)}.to(tl.int64)"
                terms.append(f"{at} * {step}" + f" * {stream.vector}" * (stream.vector > 1))
        return " + ".join(terms), self._mask(tile, access.width) if access.columns else None

    def _row(self, node: Node, tile: Tile, beyond: str = "0") -> str:
        """A tile of what the node reduces, with this value beyond the row's end."""
        value, mask = self.full(node.inputs[0], tile), self._mask(tile, node.detail.order.width)
        return f"tl.where({mask}, {value}, {beyond})" if mask else value

    def _statistics_of(self, node: Node) -> dict[str, str]:
        use = node.detail
        if use.row.is_norm:
            return self._moments(node) if use.row.method == "moments" else self._mean_square(node)
        if not node.dtype.is_floating_point:
            total = self._of_integers(node)
        else:
            total = self._maximum(node) if use.row.method == "maximum" else self._sum(node)
        total = self.let("total", total)
        formula = self.formula(use, {"total": total})
        return {"result": total if formula == total else self.let(use.name, formula)}

    def _moments(self, node: Node) -> dict[str, str]:
        use, order = node.detail, node.detail.order
        spans = self._spans(order) if _takes_steps(node) else [Tile(0, _padded(order.width))]
        tiles, norm = [self.full(node.inputs[0], tile) for tile in spans], order.norm
        traits = norm.hardware_reciprocal, not norm.rounds_squares, norm.swaps_across_waves
        sizes = order.width, _threads(node), order.threads, norm.lanes
        shape = ", ".join(map(str, (*sizes, *traits)))
        mean, m2, zero = self.fresh("mean"), self.fresh("m2"), f"({self.is_recording()} >> 1)"
        self.say(f"{mean}, {m2} = moments({listed(tiles)}, {zero}.to(tl.float32), {shape})")
        eps = self.number(use, "eps")
        return {
            "mean": mean,
            "rstd": self.let("rstd", f"rsqrt(tl.div_rn({m2}, {order.width}.0) + {eps})"),
        }

    def _mean_square(self, node: Node) -> dict[str, str]:
        use, order = node.detail, node.detail.order
        is_wide, width = _takes_steps(node), order.width
        tiles = [
            self._row(node, t)
            for t in (self._spans(order) if is_wide else [Tile(0, _padded(width))])
        ]
        shape = f"{order.threads}, {order.norm.lanes}, {not order.norm.rounds_squares}"
        total = self.let("total", self._alone(f"sum_of_squares({listed(tiles)}, {shape})", is_wide))
        mean = f"tl.div_rn({total}, {width}.0)"
        if width.bit_count() == 1:
            mean = self.rounded(f"{total} * {1 / width}", torch.float32)
        return {"rstd": self.let("rstd", f"rsqrt({mean} + {self.number(use, 'eps')})")}

    def _alone(self, total: str, is_wide: bool) -> str:
        """As a scalar. A tensor's layout would spread to the tile, and take minutes to compile."""
        return f"tl.sum({total})" if is_wide and self._block == 1 else total

    def _sum(self, node: Node) -> str:
        use, order = node.detail, node.detail.order
        threads, across, paired, vector = order.tree
        in_turn = vector == 1 and order.width > 4 * threads  # or one accumulator does as well
        vector = 4 if in_turn else vector
        length = threads * vector
        sums = self.let("sums", f"tl.zeros((BLOCK, {length}), tl.float32)")

        def add(value: str) -> None:
            if use.row.method == "sum":
                self.say(f"{sums} += {value}")
                return
            value = value if value.isidentifier() else self.let("x", value)
            if vector > 1:
                self.say(f"{sums} = tl.fma({value}, {value}, {sums})")
            else:  # each square has an accumulator to itself
                self.say(f"{sums} += {self.rounded(f'{value} * {value}', torch.float32)}")

        if _is_read_twice(node):
            with self._loop(order.width, length) as tile:
                add(self._row(node, tile))
        elif _padded(order.width) == length:
            add(self._row(node, Tile(0, length)))
        else:
            row = self.let("row", self._row(node, Tile(0, _padded(order.width))))
            for step in range(-(-order.width // length)):
                add(f"step_of({row}, {step}, {length})")
        sums = f"by_thread({sums})" if in_turn else sums
        return self._alone(f"total_of({sums}, {across}, {paired}, {vector})", _is_read_twice(node))

    def _maximum(self, node: Node) -> str:
        order = node.detail.order
        row = self._row(node, Tile(0, _padded(order.width)), 'float("-inf")')
        return f"greatest({row}, {', '.join(map(str, order.tree))}, {order.keeps_last})"

    def _of_integers(self, node: Node) -> str:
        tile, kind = (
            Tile(0, _padded(node.detail.order.width)),
            str(node.dtype).replace("torch", "tl"),
        )
        row, mask = (
            f"{self.full(node.inputs[0], tile)}.to(tl.int64)",
            self._mask(tile, node.detail.order.width),
        )
        name, beyond = ("max", -(2**63)) if node.detail.row.method == "maximum" else ("sum", 0)
        row = f"tl.where({mask}, {row}, {beyond})" if mask else row
        return f"tl.{name}({row}, 1, keep_dims=True).to({kind})"

    def reduced(self, node: Node, tile: Tile) -> str:
        use, found = node.detail, self._statistics[node]
        if not use.row.is_norm:
            rounded = self.rounded(found["result"], use.dtype)
            return rounded if rounded == found["result"] else self.let(use.name, rounded)
        given = {
            name: self.value(each, tile)
            for name, each in zip(use.operands, node.inputs, strict=True)
        }
        if use.row.method == "moments":
            found = {name: f"spread({value}, {tile.length})" for name, value in found.items()}
        given["input"] = self.full(node.inputs[0], tile)
        return self.applied(use, given | found)

    def _recorded(self, reductions: list[Node]) -> tuple[Node, ...]:
        """The reductions, and the fp32 values that are made of them and then spread over a row."""
        follow = set(reductions)
        for node in self.nodes:
            follow.update([node] * (not follow.isdisjoint(node.inputs)))
        spread = {each: None for node in self.nodes if node in self.wide for each in node.inputs}
        derived = [n for n in spread if n in follow - self.wide and n.kind == "apply"]
        return (
            *(node for node in reductions if node.dtype.is_floating_point),
            *(node for node in derived if node.dtype == torch.float32),
        )

    def _record(self, nodes: tuple[Node, ...]) -> None:
        if not nodes:
            return
        for node in nodes:
            if node.kind == "apply":
                self._statistics[node] = {"value": self.value(node, Tile(0, 1))}
        count, position = sum(len(self._statistics[node]) for node in nodes), 0
        with self.recording():
            self.say(f"slots = statistics + {count} * index[:, None]")
            for node in nodes:
                found = self._statistics[node]
                if "mean" in found:
                    at = self.let("at", f"tl.arange(0, {_threads(node)})[None, :]")
                    both = f"tl.where({at} == 0, {found['mean']}, {found['rstd']})"
                    self.say(f"tl.store(slots + {position} + {at}, {both}, {at} < 2)")
                else:
                    self.say(f"tl.store(slots + {position}, {next(iter(found.values()))})")
                position += len(found)
