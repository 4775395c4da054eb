"""The primitives over the last axis, and the orders that a vendor's registry offers for each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from portable_fusions.backends.registry import Registry
from portable_fusions.kernels.orders import ANY_ROWS, NormOrder, Tree
from portable_fusions.spec import Unsupported

WIDEST_TILE = 8192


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


class Order(NamedTuple):
    """How one row of ``width`` is added up, when eager is given any number of ``rows`` in a range.

    A norm has its ``norm`` and ``threads``, and the others a ``tree``. Integers need neither.
    """

    width: int
    rows: range = ANY_ROWS
    norm: NormOrder | None = None
    threads: int = 0
    tree: Tree | None = None
    keeps_last: bool = False  # of equal maxima


def candidates(
    reduction: Reduction, registry: Registry, dtype: torch.dtype, rows: int, width: int
) -> list[Order]:
    """Likeliest first. Raises :class:`Unsupported` if there is none."""
    widest = reduction.widest if dtype.is_floating_point else WIDEST_TILE
    if not 1 < width <= widest:
        raise Unsupported(f"width {width} is not from 2 to {widest}")
    if not dtype.is_floating_point:
        return [Order(width)]
    if reduction.is_norm:
        found = list(_of_norm(reduction, registry, rows, width))
    else:
        found = list(_of_sum(reduction, registry, dtype, rows, width))
    if not found:
        raise Unsupported(f"the registry has no order for {reduction.name}")
    return list(dict.fromkeys(found))


def _of_norm(reduction: Reduction, registry: Registry, rows: int, width: int) -> Iterator[Order]:
    if width % 4:  # eager then has another kernel
        raise Unsupported(f"width {width} is not a multiple of 4")
    for norm in registry.layer_norms if reduction.method == "moments" else registry.rms_norms:
        threads, alike = norm.threads_for(rows, width)
        yield Order(width, alike, norm, threads)


def _of_sum(
    reduction: Reduction, registry: Registry, dtype: torch.dtype, rows: int, width: int
) -> Iterator[Order]:
    for order in registry.sums:
        for vector in reduction.vectors if dtype.itemsize == 2 else (4,):
            tree, alike = order.tree(rows, width, vector)
            for keeps_last in (False, True) if reduction.method == "maximum" else (False,):
                yield Order(width, alike, tree=tree, keeps_last=keeps_last)
