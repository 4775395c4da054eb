"""The gated residual of diffusion transformers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from portable_fusions import dispatch, layout
from portable_fusions.ops.probes import Probes
from portable_fusions.spec import Op, Scalars, Tensors


def gated_residual(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """``x + gate * update``, with eager's bits: the product is rounded before the sum."""
    return dispatch.run(GATED_RESIDUAL, (x, gate, update))


def _eager(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    return x + gate * update


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[tuple[Tensors, Scalars]]:
    make = Probes(dtype)
    values = make.every_value()
    yield (make.normal(*values.shape), values, make.normal(*values.shape)), ()
    yield (values, make.normal(*values.shape), values), ()  # terms of one size, at every size
    yield (make.normal(2, 33, 1000), make.normal(2, 1, 1000), make.normal(2, 33, 1000)), ()
    yield make.special_combinations(3), ()


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> tuple[Tensors, Scalars]:
    return (make(1, tokens, width), make(1, 1, width), make(1, tokens, width)), ()


GATED_RESIDUAL = Op(
    "gated_residual", eager=_eager, shape=layout.broadcast, probes=_probes, example=_example
)
