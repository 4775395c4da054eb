"""SwiGLU, on separate and on packed operands, and GeGLU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from portable_fusions import dispatch, layout
from portable_fusions.ops.probes import Probes
from portable_fusions.spec import ArgumentError, Arguments, Op, Shape, Unsupported


def swiglu(
    gate: torch.Tensor, up: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """``F.silu(gate) * up``, with eager's bits.

    ``out`` must have the result's shape, dtype and device, and must not overlap an input.
    """
    return dispatch.run(SWIGLU, (gate, up), (), out)


def packed_swiglu(x: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """:func:`swiglu` of the two halves of the last axis of ``x``, the gate first.

    ``x`` and ``out`` may be column slices of wider tensors; neither is copied.
    """
    return dispatch.run(PACKED_SWIGLU, (x,), (), out)


def _eager(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def _eager_packed(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"packed_swiglu: x must be a tensor, not {type(x).__name__}")
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ArgumentError(f"packed_swiglu: x needs a last axis of even width, but is {x.shape}")
    half = x.shape[-1] // 2
    return _eager(x[..., :half], x[..., half:])


def _packed_shape(x: Shape) -> Shape:
    if not x or x[-1] % 2:
        raise Unsupported("x has no last axis of even width")
    return (*x[:-1], x[-1] // 2)


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype)
    gate = make.every_value()
    yield (gate, torch.ones_like(gate)), ()  # SiLU alone, with no second rounding to hide behind
    yield (gate, make.normal(*gate.shape)), ()
    yield (make.normal(2, 33, 1000, std=4.0), make.normal(2, 33, 1000)), ()
    yield make.special_combinations(2), ()


def _packed_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    for halves, scalars in _probes(dtype, width):
        yield (torch.cat(halves, dim=-1),), scalars


SWIGLU = Op(
    "swiglu",
    calls=("silu",),
    eager=_eager,
    shape=layout.broadcast,
    probes=_probes,
    example=lambda make, tokens, width: ((make(1, tokens, width), make(1, tokens, width)), ()),
    own_shard="elements",
)
GEGLU = dataclasses.replace(
    SWIGLU,
    name="geglu",
    calls=("gelu",),
    eager=lambda gate, up: F.gelu(gate, approximate="tanh") * up,
)
PACKED_SWIGLU = Op(
    "packed_swiglu",
    calls=("silu",),
    eager=_eager_packed,
    shape=_packed_shape,
    probes=_packed_probes,
    example=lambda make, tokens, width: ((make(1, tokens, 2 * width),), ()),
    own_shard="rows",
)
