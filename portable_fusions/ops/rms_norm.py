"""RMSNorm, as torch computes it and as models spell it out: alone, rotated, or after a sum."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions import compat, dispatch
from portable_fusions.ops import rope
from portable_fusions.ops.probes import Probes, in_pieces
from portable_fusions.spec import (
    DTYPES,
    ArgumentError,
    Arguments,
    Op,
    Shape,
    Tensors,
    Unsupported,
)


def rms_norm_rope(
    x: torch.Tensor,
    weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """``F.rms_norm`` over the last axis, then adjacent pairs rotated in fp32, with eager's bits.

    For ``x`` of ``[batch, tokens, heads, width]`` the tables are ``[tokens, width]`` or
    ``[batch, tokens, width]``. Tables with as many axes as ``x`` broadcast as they are. ``x`` and
    ``out`` may be slices of larger tensors; neither is copied.
    """
    tensors = over_heads(x, weight, cos, sin)
    return dispatch.run(RMS_NORM_ROPE, tensors, (eps,), out)


def over_heads(x: torch.Tensor, weight: torch.Tensor, *tables: torch.Tensor) -> Tensors:
    """The operands, with an axis for the heads in each table that lacks one."""
    for name, value in zip(("x", "cos", "sin"), (x, *tables), strict=True):
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"rms_norm_rope: {name} must be a tensor, not {type(value).__name__}")
    return x, weight, *[t.unsqueeze(-2) if 1 < t.ndim < x.ndim else t for t in tables]


def is_head(width: int) -> bool:
    """Eager's RMSNorm is one kernel too, and slow only on rows as narrow as these."""
    return width <= 512 and width % 4 == 0


def _normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _fits(table: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether the table broadcasts to x, in terms that every version of Dynamo can trace."""
    for axis in range(-table.ndim, 0):
        if -axis > x.ndim or (table.shape[axis] != 1 and table.shape[axis] != x.shape[axis]):
            return False
    return True


def _normed_and_rotated(
    x: torch.Tensor, weight: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, eps: float
) -> torch.Tensor:
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ArgumentError(f"rms_norm_rope: x needs a last axis of even width, but is {x.shape}")
    for name, table in (("cos", cos), ("sin", sin)):
        if not _fits(table, x):
            raise ArgumentError(
                f"rms_norm_rope: {name}, taken as {table.shape}, does not fit x of {x.shape}: "
                "pass [tokens, width] or [batch, tokens, width] for [batch, tokens, heads, width]"
            )
    return rope.rotated(_normed(x, weight, eps), cos, sin)


def _cast_normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (x * _cast_rstd(x, eps)).to(weight.dtype) * weight


def _llama_normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return weight * _unit(x.float(), eps).to(x.dtype)


def _gemma_normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (_unit(x.float(), eps) * (1.0 + weight.float())).to(x.dtype)


def _unit(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _cast_rstd(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + rest[-1])


def _statistics(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Each row's fp32 rstd. It shows a wrong order in many rows; outputs in few."""
    if not compat.HAS_FUSED_RMS_NORM:
        return _cast_rstd(x, *rest)
    return compat.rms_norm_rstd(x, weight, rest[-1])


def _shape(x: Shape, weight: Shape) -> Shape:
    if not x or weight != x[-1:]:
        raise Unsupported("the weight is not a vector as wide as x")
    return x


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype)
    width = width or 128
    yield (make.hard_rows(width), make.normal(width)), (1e-6,)
    yield (make.swamped_rows(width), make.normal(width)), (1e-6,)
    yield (make.edge_rows(width), make.normal(width)), (0.0,)
    yield (make.edge_rows(width), make.refolded(make.specials(), width)[0]), (1e-5,)
    yield (make.refolded(make.every_value(), width), make.normal(width)), (1e-6,)


def _rotated_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make, wide = Probes(dtype), Probes(torch.float32)
    for (x, weight), scalars in _probes(dtype, width):
        yield (x, weight, *wide.normal(2, *x.shape)), scalars
    for (x, cos, sin), _ in rope.rotation_probes(dtype, width):
        weight = make.normal(x.shape[-1] // 2).repeat_interleave(2)  # keeps equal pairs equal
        yield (x, weight, cos, sin), (1e-6,)


def _complex_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    for (x, weight, cos, sin), scalars in _rotated_probes(dtype, width):
        yield (x, weight, rope.as_complex(cos, sin)), scalars


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return rope.heads_example(make, tokens, width)[:2], (1e-6,)


def _row_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return (make(1, tokens, width), make(width)), (1e-6,)


def _complex_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    x, weight, cos, sin = rope.heads_example(make, tokens, width)
    return (x, weight, rope.as_complex(cos, sin)), (1e-6,)


def _residual_shape(x: Shape, update: Shape, weight: Shape) -> Shape:
    if update != x:
        raise Unsupported("the update has another shape than x")
    return _shape(x, weight)


def _residual_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype, seed=1)
    for (x, weight), scalars in _probes(dtype, width):
        yield (x, x * make.normal(*x.shape, std=0.03), weight), scalars  # keeps the rows' character
    x, update = (make.refolded(values, width or 128) for values in make.special_combinations(2))
    yield (x, update, make.normal(x.shape[-1])), (1e-6,)


def _after_residual(norm: Op) -> Op:
    def eager(x: torch.Tensor, update: torch.Tensor, weight: torch.Tensor, eps: float) -> Tensors:
        total = x + update
        return total, norm.eager(total, weight, eps)

    def example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
        tensors, scalars = norm.example(make, tokens, width)
        return (make(1, tokens, width), *tensors), scalars

    return Op(
        f"residual_{norm.name}",
        eager=eager,
        shape=_residual_shape,
        probes=_residual_probes,
        example=example,
        statistics=lambda x, update, *rest: _cast_rstd(x + update, *rest),
        results=2,
        refit=in_pieces,
    )


RMS_NORM = Op(
    "rms_norm",
    calls=("rms_norm",),
    eager=_normed,
    shape=_shape,
    probes=_probes,
    example=_example,
    statistics=_statistics,
    refit=in_pieces,
    autocasts_to_fp32=compat.AUTOCAST_WIDENS_RMS_NORM,
)
RMS_NORM_ROPE = Op(
    "rms_norm_rope",
    calls=("rms_norm",),
    eager=_normed_and_rotated,
    shape=lambda x, weight, cos, sin: rope.rotation_shape(_shape(x, weight), cos, sin),
    probes=_rotated_probes,
    example=lambda make, tokens, width: (rope.heads_example(make, tokens, width), (1e-6,)),
    statistics=_statistics,
    refit=in_pieces,
    autocasts_to_fp32=compat.AUTOCAST_WIDENS_RMS_NORM,
    own_dtypes={2: DTYPES, 3: DTYPES},
    own_shard="rows",
)
CAST_RMS_NORM = Op(
    "cast_rms_norm",
    eager=_cast_normed,
    shape=_shape,
    probes=_probes,
    example=_example,
    statistics=_cast_rstd,
    refit=in_pieces,
)
LLAMA_RMS_NORM = dataclasses.replace(
    CAST_RMS_NORM, name="llama_rms_norm", eager=_llama_normed, example=_row_example
)
GEMMA_RMS_NORM = dataclasses.replace(LLAMA_RMS_NORM, name="gemma_rms_norm", eager=_gemma_normed)
RESIDUAL_LLAMA_RMS_NORM = _after_residual(LLAMA_RMS_NORM)
RESIDUAL_GEMMA_RMS_NORM = _after_residual(GEMMA_RMS_NORM)
CAST_RMS_NORM_COMPLEX_ROPE = Op(
    "cast_rms_norm_complex_rope",
    eager=lambda x, weight, turns, eps: rope.rotated_complex(_cast_normed(x, weight, eps), turns),
    shape=lambda x, weight, turns: rope.complex_shape(_shape(x, weight), turns),
    probes=_complex_probes,
    example=_complex_example,
    statistics=_cast_rstd,
    own_dtypes={2: (torch.complex64,)},
    refit=in_pieces,
)
