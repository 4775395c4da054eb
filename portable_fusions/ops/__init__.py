"""The ops: one file per family, holding the public function, its eager expression and probes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from portable_fusions import dispatch
from portable_fusions.ops.layer_norm import LAYER_NORM_MODULATE, layer_norm_modulate
from portable_fusions.ops.residual import GATED_RESIDUAL, gated_residual
from portable_fusions.ops.swiglu import PACKED_SWIGLU, SWIGLU, packed_swiglu, swiglu
from portable_fusions.spec import Decision, Op

__all__ = ["OPS", "explain", "gated_residual", "layer_norm_modulate", "packed_swiglu", "swiglu"]

# A function's positional parameters are its op's tensors; the others are scalars, and ``out``.
OPS: dict[Op, Callable[..., torch.Tensor]] = {
    SWIGLU: swiglu,
    PACKED_SWIGLU: packed_swiglu,
    GATED_RESIDUAL: gated_residual,
    LAYER_NORM_MODULATE: layer_norm_modulate,
}


def explain(op: Callable[..., torch.Tensor] | str, /, *args: Any, **kwargs: Any) -> Decision:
    """Say which kernel ``op(*args, **kwargs)`` would run, or why it would run eager.

    ``op`` is one of this library's ops, or its name. A new signature is verified, as a call would
    do, but no argument is written and nothing is counted.
    """
    for record, function in OPS.items():
        if op is function or (isinstance(op, str) and op == record.name):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            scalars = dict(bound.kwargs)
            out = scalars.pop("out", None)
            if out is not None:
                dispatch.check_out(record, bound.args, out)
            return dispatch.choose(record, bound.args, tuple(scalars.values()), out).decision
    raise ValueError(f"unknown op {op!r}; valid ops: {', '.join(record.name for record in OPS)}")
