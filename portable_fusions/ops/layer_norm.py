"""Adaptive LayerNorm: normalize without weights, then scale and shift."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from portable_fusions import dispatch, layout
from portable_fusions.ops.probes import Probes
from portable_fusions.spec import Op, Scalars, Shape, Tensors, Unsupported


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


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[tuple[Tensors, Scalars]]:
    make = Probes(dtype)
    width = width or 1024
    info = torch.finfo(dtype)

    # A mean far from zero, or a few huge values, make the order of summation matter most.
    plain, offset = make.normal(16, width), make.normal(16, width, mean=40.0)
    heavy_tailed = make.normal(16, width) * make.normal(16, width, std=2.0).clamp(max=7).exp()
    subnormal = make.normal(16, width, std=info.tiny / 4)
    x = torch.stack([plain, offset, heavy_tailed, subnormal])
    yield (x, make.normal(4, 1, width), make.normal(4, 1, width)), (1e-6,)

    # Constant rows, rows with one special value, and (with no eps) a variance that is subnormal.
    specials = make.specials()
    spiked = make.normal(16, width)
    spiked[:, width // 3] = specials
    faint = make.normal(16, width, std=info.tiny**0.5 / 4)
    x = torch.stack([specials[:, None].expand(16, width), spiked, faint])
    yield (x, make.normal(3, 16, width), make.normal(3, 16, width)), (0.0,)

    # Every pair of special scale and shift, on rows that normalize to zero and on rows that don't.
    scale, shift = (_refolded(values, width) for values in make.special_combinations(2))
    x = torch.stack([torch.ones_like(scale), make.normal(*scale.shape)])
    yield (x, scale, shift), (1e-5,)

    values = _refolded(make.every_value(), width)
    yield (make.normal(*values.shape), values, make.normal(*values.shape)), (1e-6,)


def _refolded(values: torch.Tensor, width: int) -> torch.Tensor:
    """The values in rows of this width, the last row filled by starting over."""
    rows = -(-values.numel() // width)
    return values.flatten()[torch.arange(rows * width, device="cpu") % values.numel()].view(
        -1, width
    )


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> tuple[Tensors, Scalars]:
    return (make(1, tokens, width), make(1, 1, width), make(1, 1, width)), (1e-6,)


LAYER_NORM_MODULATE = Op(
    "layer_norm_modulate",
    eager=_eager,
    shape=_shape,
    probes=_probes,
    example=_example,
    statistics=_statistics,
    autocasts_to_fp32=True,
)
