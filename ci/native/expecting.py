"""What a kernel's own expressions say that its machine code must have."""

import functools
import math
import re
from collections import Counter
from typing import Any

from ci.native.building import VENDORS, Sample
from portable_fusions.compiler.arranging import NARROW, Access, Body
from portable_fusions.compiler.nodes import Node
from portable_fusions.spec import HALF_DTYPES

MOST_THREADS = 512
MOST_SHARED_BYTES = {"cuda": 99 * 1024, "rocm": 64 * 1024, "xpu": 64 * 1024}  # on the least GPU


def threads(compiled: Any) -> int:
    metadata = compiled.metadata
    return metadata.num_warps * getattr(metadata, "threads_per_warp", metadata.target.warp_size)


def roundings(sample: Sample, compiled: Any) -> float:
    """The fewest values that one thread's code rounds to 16 bits. A loop's body counts once."""
    shapes = re.findall(r"tt\.store .*: tensor<([\dx]+)x!tt\.ptr<", compiled.asm["ttir"])
    sizes = [math.prod(map(int, shape.split("x"))) for shape in shapes]
    assert sizes, "no store was found"
    if not sample.kernels:  # its docstring has a formula for each result
        source = sample.launch.source.fn
        results = sum(name.endswith("out") for name in sample.launch.source.arg_names)
        return len(re.findall(r"\br\(", source.__doc__)) / results * sum(sizes) / threads(compiled)
    body = sample.kernels[0].body
    stored = sum(sizes[: len(sizes) - len(sample.kernels[0].recorded)])  # statistics come last
    if body.is_tiled:  # only what follows its reductions is counted, once for each result
        return stored / len(body.stores) / threads(compiled) * bool(_rounded_columns(body, ""))
    copies = stored / sum(_columns(store.access, body) for store in body.stores)
    if body.reduces:  # a compiler may drop the columns that only pad a tile
        copies = min(copies, int(re.search(r"BLOCK: .* = (\d+)", sample.launch.source)[1]))
    return copies * _rounded_columns(body, VENDORS[sample.target]) / threads(compiled)


def _columns(access: Access, body: Body) -> int:
    """Without reductions, the unit is one short vector."""
    return access.width if body.reduces else bool(access.columns) << access.paired


def _rounded_columns(body: Body, vendor: str) -> int:
    counts: dict[Node, int] = {}

    @functools.cache
    def columns(node: Node) -> int:
        if node.kind == "load":
            return _columns(node.place, body)
        # What a sum reads may be computed in a loop, a few columns at a time.
        is_sum = node.kind == "reduce" and not node.detail.row.is_norm
        width = 1 if is_sum else max(map(columns, node.inputs), default=0)
        if node.kind in ("part", "join"):
            return width // 2 if node.kind == "part" else 2 * width
        counts[node] = width * _times_rounded(node, vendor)
        return width

    for store in body.stores:
        columns(store.value)
    return sum(counts.values())


def _times_rounded(node: Node, vendor: str) -> int:
    use = node.detail
    only_picks = use.name in ("neg", "masked_fill")  # among values that can be rounded beforehand
    is_exact = use.table or only_picks or getattr(use.row, "kind", None) == "exact"
    if node.dtype not in HALF_DTYPES or is_exact or not use.common.is_floating_point:
        return 0
    # AMD's roundings are counted by their test for NaN, which these steps can share or replace.
    if vendor == "rocm" and ("sqrt_rn" in use.formula or use.name == "leaky_relu"):
        return 0
    return 1 + use.formula.count("{dtype}, GUARD")


def _row_loads(sample: Sample) -> list[bool]:
    """Whether each is used whole. A compiler skips the half of a pair that nothing uses."""
    bodies = [kernel.body for kernel in sample.kernels[:1]]
    parts = Counter(n.inputs[0] for body in bodies for n in body.nodes if n.kind == "part")
    return [parts[node] != 1 for body in bodies for node in body.loads if node.place.columns]


def loads_rows(sample: Sample) -> bool:
    """Intel's compiler cuts a load into 32-bit ones if it only feeds exact divisions."""
    formulas = [use.formula for use in sample.uses]
    is_cut = VENDORS[sample.target] == "xpu" and formulas == ["tl.div_rn({self}, {other})"]
    return not sample.kernels or (any(_row_loads(sample)) and not is_cut)


def has_a_stack(sample: Sample) -> bool:
    """A math library reduces a large angle in an array, and Intel's exact root is a call."""
    has_root = VENDORS[sample.target] == "xpu" and "sqrt_rn" in str(sample.launch.source)
    return has_root or any(use.name in ("sin", "cos") and not use.table for use in sample.uses)


def loads_single_values(sample: Sample) -> bool:
    """From a table, across memory, or where eager's number of threads read a long row again."""
    if any(kernel.body.transposes for kernel in sample.kernels):
        return True
    sums = (use.order for use in sample.uses if use.order and use.row.method in ("sum", "squares"))
    is_read_again = any(order.tree and order.width > NARROW for order in sums)
    return any(use.table for use in sample.uses) or is_read_again or not all(_row_loads(sample))
