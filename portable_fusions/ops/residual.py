"""The gated residual of diffusion transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from portable_fusions import dispatch, layout
from portable_fusions.ops.probes import Probes
from portable_fusions.spec import Arguments, Op


def gated_residual(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """``x + gate * update``, with eager's bits: the product is rounded before the sum."""
    return dispatch.run(GATED_RESIDUAL, (x, gate, update))


def _eager(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    return x + gate * update


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype)
    values = make.every_value()
    yield (make.normal(*values.shape), values, make.normal(*values.shape)), ()
    yield (values, make.normal(*values.shape), values), ()  # terms of one size, at every size
    yield (make.normal(2, 33, 1000), make.normal(2, 1, 1000), make.normal(2, 33, 1000)), ()
    yield make.special_combinations(3), ()


def _fp32_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    yield from _probes(dtype, width)
    # A product that almost cancels x leaves its fp32 rounding in a 16-bit result.
    x, update = Probes(dtype).normal(2, 16, 1024, std=1024.0)
    yield (x, -x.float() / update.float(), update), ()


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return (make(1, tokens, width), make(1, 1, width), make(1, tokens, width)), ()


def _fp32_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    (x, gate, update), _ = _example(make, tokens, width)
    return (x, gate.float() / 3, update), ()


GATED_RESIDUAL = Op(
    "gated_residual",
    eager=_eager,
    shape=layout.broadcast,
    probes=_probes,
    example=_example,
    own_shard="elements",
)
GATED_RESIDUAL_FP32 = Op(
    "gated_residual_fp32",
    eager=lambda x, gate, update: (x.float() + update.float() * gate).to(x.dtype),
    shape=layout.broadcast,
    probes=_fp32_probes,
    example=_fp32_example,
    own_dtypes={1: (torch.float32,)},
)
