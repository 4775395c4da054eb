"""The primitives that reduce, and the orders that a vendor's registry offers for each.

A row is the elements that make one result, along whichever axes they lie.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.backends.registry import Registry
from portable_fusions.compiler import indexing
from portable_fusions.compiler.program import Ref
from portable_fusions.kernels.orders import ANY_ROWS, NormOrder, Seen, Tree
from portable_fusions.spec import Shape, Unsupported, dtype_name

WIDEST_TILE = 8192
_SETTLED = 1024  # rows, from which their number changes no order


@dataclass(frozen=True, eq=False)
class Reduction:
    """``method`` is how a row is read, and ``formula`` what is then made of it.

    A sum's formula has its ``total``. A norm's has the row as ``input``, and its statistics.
    ``vectors`` are the numbers of 16-bit elements that an eager thread may take at once.
    """

    name: str
    method: Literal["sum", "squares", "maximum", "moments", "fused squares"]
    formula: str
    widest: int
    when: Mapping[str, Any] = field(default_factory=dict)
    vectors: tuple[int, ...] = (4,)

    @property
    def is_norm(self) -> bool:
        return self.method in ("moments", "fused squares")


_NORMED = "{rstd} * ({input} - {mean})"
_PLAIN, _WEIGHTED = {"weight": None, "bias": None}, {"bias": None}

# By ATen's name. The first row that fits is taken.
# fmt: off
BY_NAME = {
    "sum": [Reduction("sum", "sum", "{total}", 32_768, vectors=(8, 4))],
    "mean": [Reduction("mean", "sum", "{total} * {factor}", 32_768, vectors=(8, 4))],
    "amax": [Reduction("amax", "maximum", "{total}", 16_384)],
    "linalg_vector_norm": [Reduction("norm", "squares", "tl.sqrt_rn({total})", 32_768, {"ord": 2})],
    "native_layer_norm": [
        Reduction("layer_norm", "moments", _NORMED, 16_384, _PLAIN),
        Reduction("layer_norm", "moments", "{weight} * (" + _NORMED + ")", 16_384, _WEIGHTED),
        Reduction("layer_norm", "moments", "tl.fma({weight}, " + _NORMED + ", {bias})", 16_384),
    ],
    "_fused_rms_norm": [
        Reduction("rms_norm", "fused squares", "{rstd} * {input}", 16_384, {"weight": None}),
        Reduction("rms_norm", "fused squares", "{rstd} * {input} * {weight}", 16_384),
    ],
}
# fmt: on


class Rows(NamedTuple):
    """``number`` rows of ``width`` elements that are ``stride`` apart, as eager finds them.

    If it finds neighbouring rows nearer than that, a thread of its takes so many ``together``.
    """

    number: int
    width: int
    stride: int = 1
    together: int = 0

    @property
    def is_strided(self) -> bool:
        return self.stride != 1 or self.together > 0


def rows_of(x: Ref, axes: set[int], starts: Ref, target: Ref, alignment: int) -> Rows:
    """Those of ``x`` along these axes. Their ``starts`` have the shape of the result."""
    along = replace(x, shape=tuple(n if i in axes else 1 for i, n in enumerate(x.shape)))
    [along] = indexing.coalesced(along, [])
    if len(along.shape) > 1:
        raise Unsupported("its axes are apart in memory: reduce one at a time")
    [width], [stride] = along.shape, along.strides
    _, starts = indexing.coalesced(target, [starts])  # eager goes by the result's order
    together = 0
    if starts.shape and starts.strides[-1] <= stride:
        steps = alignment // x.dtype.itemsize, stride, starts.shape[-1], *starts.strides[:-1]
        together = math.gcd(4, *steps) if starts.strides[-1] == 1 else 1
    if target.count * target.dtype.itemsize >= 2**31:
        raise Unsupported("its result has 2 GiB or more: reduce it in parts")
    shape, strides = (*starts.shape, width), (*starts.strides, stride)
    _check_parts(shape, strides, x.dtype.itemsize, whole=1 + bool(together))
    return Rows(target.count, width, stride, together)


def _check_parts(shape: Shape, strides: Shape, itemsize: int, whole: int) -> None:
    """Eager halves the longest axis until a part is under 2 GiB. The last ``whole`` axes, and
    many rows, must be left to each part, or its order is another."""
    if max((layout.extent(shape, strides) - 1) * itemsize + 1, math.prod(shape)) < 2**31:
        return
    extents = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    axis = extents.index(max(extents))
    if axis >= len(shape) - whole or math.prod(shape[:-1]) < 3 * _SETTLED or 0 in strides:
        raise Unsupported("eager cuts the rows of 2 GiB or more: reduce a slice at a time")
    for half in {shape[axis] // 2, -(-shape[axis] // 2)}:
        _check_parts((*shape[:axis], half, *shape[axis + 1 :]), strides, itemsize, whole)


class Order(NamedTuple):
    """How one row of ``width`` is added up, when eager is given any number of ``rows`` in a range.

    A norm has its ``norm`` and ``threads``, and the others a ``tree``. Integers need neither.
    The last two fields are those of :class:`Rows`.
    """

    width: int
    rows: range = ANY_ROWS
    norm: NormOrder | None = None
    threads: int = 0
    tree: Tree | None = None
    keeps_last: bool = False  # of equal maxima
    is_strided: bool = False
    together: int = 0

    @property
    def kind(self) -> Order:
        """What a verdict holds for. Across rows, eager's order changes only at powers of two."""
        return self._replace(width=1 << self.width.bit_length() - 1) if self.is_strided else self


class Sought(NamedTuple):
    """A reduction, by ATen's ``name``, whose order on dense rows is to be found on the device."""

    name: str
    reduction: Reduction
    dtype: torch.dtype
    width: int


def as_seen(seen: Seen) -> Order:
    if isinstance(seen.order, NormOrder):
        return Order(seen.width, seen.rows, seen.order, seen.order.threads)
    assert isinstance(seen.order, Tree)
    return Order(seen.width, seen.rows, tree=seen.order)


def can_be_found(reduction: Reduction, dtype: torch.dtype, rows: Rows) -> bool:
    return dtype.is_floating_point and not rows.is_strided and reduction.method != "maximum"


def candidates(
    reduction: Reduction, registry: Registry, dtype: torch.dtype, rows: Rows
) -> list[Order]:
    """The registry's, likeliest first. Raises :class:`Unsupported` if a search is no use either."""
    width = rows.width
    widest = reduction.widest if dtype.is_floating_point else WIDEST_TILE
    if not 1 < width <= widest:
        raise Unsupported(f"width {width} is not from 2 to {widest}")
    is_known = dtype.is_floating_point and all(each.knows_strides for each in registry.sums)
    if rows.is_strided and not is_known:
        raise Unsupported("rows are not dense: make the reduced axis last and contiguous")
    if not dtype.is_floating_point:
        return [Order(width)]
    if reduction.is_norm:
        found = list(_of_norm(reduction, registry, rows.number, width))
    else:
        found = list(_of_sum(reduction, registry, dtype, rows))
    if can_be_found(reduction, dtype, rows):
        case = reduction.name, dtype_name(dtype), width
        found[:0] = (as_seen(x) for x in registry.seen if x[:3] == case and rows.number in x.rows)
    elif not found:
        raise Unsupported(f"the registry has no order for {reduction.name}")
    return list(dict.fromkeys(found))


def _of_norm(reduction: Reduction, registry: Registry, rows: int, width: int) -> Iterator[Order]:
    if width % 4:  # eager then has another kernel
        raise Unsupported(f"width {width} is not a multiple of 4")
    for norm in registry.layer_norms if reduction.method == "moments" else registry.rms_norms:
        threads, alike = norm.threads_for(rows, width)
        yield Order(width, alike, norm, threads)


def _of_sum(
    reduction: Reduction, registry: Registry, dtype: torch.dtype, rows: Rows
) -> Iterator[Order]:
    vectors = (1,) if rows.is_strided else reduction.vectors if dtype.itemsize == 2 else (4,)
    for order in registry.sums:
        for vector in vectors:
            find = order.tree_across if rows.together else order.tree
            tree, alike = find(rows.number, rows.width, rows.together or vector)
            for last in (False, True) if reduction.method == "maximum" else (False,):
                yield Order(rows.width, alike, None, 0, tree, last, rows.is_strided, rows.together)
