"""Ops that are one kernel in eager too. They gain by writing their part of a concatenation."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from portable_fusions import layout
from portable_fusions.ops.probes import Probes
from portable_fusions.spec import Arguments, Op


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype)
    yield (make.every_value(),), ()
    yield (make.normal(2, 33, 1000, std=2.0),), ()
    yield (make.specials(),), ()


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return (make(1, tokens, width),), ()


GELU_TANH = Op(
    "gelu_tanh",
    calls=("gelu",),
    eager=lambda x: F.gelu(x, approximate="tanh"),
    shape=layout.broadcast,
    probes=_probes,
    example=_example,
)
COPY = Op(
    "copy",
    eager=lambda x: x.clone(memory_format=torch.contiguous_format),
    shape=layout.broadcast,
    probes=_probes,
    example=_example,
)
