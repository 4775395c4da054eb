"""Adaptive LayerNorm: normalize without weights, then scale and shift."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions import dispatch, layout
from portable_fusions.ops.probes import Probes, in_pieces
from portable_fusions.ops.residual import GATED_RESIDUAL, gated_residual
from portable_fusions.spec import Arguments, Op, Shape, Unsupported


def layer_norm_modulate(
    x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, *, eps: float = 1e-6
) -> torch.Tensor:
    """``F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift``, with eager's bits.

    ``scale`` and ``shift`` broadcast as they do in that expression: for ``x`` of
    ``[batch, tokens, width]``, pass ``[batch, 1, width]`` or ``[batch, tokens, width]``.
    """
    return dispatch.run(LAYER_NORM_MODULATE, (x, scale, shift), (eps,))


def _eager(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"layer_norm_modulate: x must be a tensor, not {type(x).__name__}")
    return F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift


def _statistics(
    x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float
) -> torch.Tensor:
    """Each row's fp32 mean and rstd. They show a wrong order in most rows; outputs in few."""
    _, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], None, None, eps)
    return torch.cat([mean, rstd], dim=-1).float()


def _shape(x: Shape, scale: Shape, shift: Shape) -> Shape:
    if not x:
        raise Unsupported("x has no axis to normalize")
    return layout.broadcast(x, scale, shift)


def _probes(
    dtype: torch.dtype, width: int | None, modulation: torch.dtype | None = None
) -> Iterator[Arguments]:
    make, other = Probes(dtype), Probes(modulation or dtype, seed=1)
    width = width or 1024
    yield (make.hard_rows(width), *other.normal(2, 4, 1, width)), (1e-6,)
    yield (make.edge_rows(width), *other.normal(2, 3, 16, width)), (0.0,)

    # Every pair of special scale and shift, on rows that normalize to zero and on rows that don't.
    scale, shift = (other.refolded(values, width) for values in other.special_combinations(2))
    x = torch.stack([torch.ones_like(scale, dtype=dtype), make.normal(*scale.shape)])
    yield (x, scale, shift), (1e-5,)

    values = other.refolded(other.every_value(), width)
    yield (make.normal(*values.shape), values, other.normal(*values.shape)), (1e-6,)


def _fp32_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    yield from _probes(dtype, width, torch.float32)
    # A shift that almost cancels the product leaves its fp32 rounding in a 16-bit result.
    x = Probes(dtype).normal(16, width or 1024)
    scale = Probes(torch.float32, seed=1).normal(*x.shape, std=1024.0)
    yield (x, scale, -_eager(x.float(), scale, torch.zeros_like(scale), 1e-6)), (1e-6,)


def _residual_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype, seed=2)
    width = width or 1024
    for (x, scale, shift), scalars in _probes(dtype, width):
        yield (x, make.normal(*scale.shape), x.flip(-1), scale, shift), scalars
    terms = (make.refolded(term, width) for term in make.special_combinations(3))
    yield (*terms, *make.normal(2, width)), (1e-6,)


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return (make(1, tokens, width), make(1, 1, width), make(1, 1, width)), (1e-6,)


def _fp32_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    (x, scale, shift), scalars = _example(make, tokens, width)
    return (x, scale.float() / 3, shift.float() / 3), scalars


def _residual_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    terms, _ = GATED_RESIDUAL.example(make, tokens, width)
    return (*terms, make(1, 1, width), make(1, 1, width)), (1e-6,)


def _after_residual(residual: Callable[..., Any], then: Callable[..., Any]) -> Callable[..., Any]:
    """Join a function of ``x, gate, update`` and one of its result, ``scale, shift, eps``."""

    def joined(x: Any, gate: Any, update: Any, *modulation: Any) -> tuple[Any, Any]:
        total = residual(x, gate, update)
        return total, then(total, *modulation)

    return joined


def _residual_shape(x: Shape, gate: Shape, update: Shape, scale: Shape, shift: Shape) -> Shape:
    if _shape(layout.broadcast(x, gate, update), scale, shift) != x:
        raise Unsupported("x is broadcast")
    return x


LAYER_NORM_MODULATE = Op(
    "layer_norm_modulate",
    calls=("layer_norm",),
    eager=_eager,
    shape=_shape,
    probes=_probes,
    example=_example,
    statistics=_statistics,
    refit=in_pieces,
    autocasts_to_fp32=True,
    own_shard="rows",
)
LAYER_NORM_MODULATE_FP32 = Op(
    "layer_norm_modulate_fp32",
    calls=("layer_norm",),
    eager=lambda x, *modulation: _eager(x.float(), *modulation).to(x.dtype),
    shape=_shape,
    probes=_fp32_probes,
    example=_fp32_example,
    statistics=lambda x, *modulation: _statistics(x.float(), *modulation),
    refit=in_pieces,
    own_dtypes={1: (torch.float32,), 2: (torch.float32,)},
)
RESIDUAL_LAYER_NORM_MODULATE = Op(
    "residual_layer_norm_modulate",
    calls=("layer_norm",),
    eager=_after_residual(GATED_RESIDUAL.eager, _eager),
    shape=_residual_shape,
    probes=_residual_probes,
    example=_residual_example,
    statistics=lambda *operands: _after_residual(GATED_RESIDUAL.eager, _statistics)(*operands)[1],
    refit=in_pieces,
    autocasts_to_fp32=True,
    results=2,
    apart=_after_residual(
        gated_residual, lambda x, scale, shift, eps: layer_norm_modulate(x, scale, shift, eps=eps)
    ),
)
MODULATE = Op(
    "modulate",
    eager=lambda x, scale, shift: x * (1 + scale) + shift,
    shape=layout.broadcast,
    probes=lambda dtype, width: ((tensors, ()) for tensors, _ in _probes(dtype, width)),
    example=lambda make, tokens, width: (_example(make, tokens, width)[0], ()),
)
