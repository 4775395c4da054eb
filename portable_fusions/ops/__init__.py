"""The ops: one file per family, holding the eager expressions, probes and public functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from portable_fusions import dispatch
from portable_fusions.ops import (
    append,
    half_rope,
    layer_norm,
    linear,
    parts,
    residual,
    rms_norm,
    rope,
    swiglu,
)
from portable_fusions.spec import Decision, Op

# A function's positional parameters are its op's tensors; the others are scalars, and ``out``.
PUBLIC: dict[Op, Callable[..., torch.Tensor]] = {
    swiglu.SWIGLU: swiglu.swiglu,
    swiglu.PACKED_SWIGLU: swiglu.packed_swiglu,
    residual.GATED_RESIDUAL: residual.gated_residual,
    layer_norm.LAYER_NORM_MODULATE: layer_norm.layer_norm_modulate,
    rms_norm.RMS_NORM_ROPE: rms_norm.rms_norm_rope,
    linear.LINEAR_SWIGLU: linear.linear_swiglu,
}
# The others have no function: only rewritten graphs and patched modules call them.
OPS = (
    *PUBLIC,
    layer_norm.RESIDUAL_LAYER_NORM_MODULATE,
    layer_norm.LAYER_NORM_MODULATE_FP32,
    layer_norm.MODULATE,
    residual.GATED_RESIDUAL_FP32,
    rms_norm.RMS_NORM,
    rms_norm.CAST_RMS_NORM,
    rms_norm.CAST_RMS_NORM_COMPLEX_ROPE,
    rope.ROPE,
    rope.STRIDED_ROPE,
    rope.COMPLEX_ROPE,
    parts.GELU_TANH,
    parts.COPY,
    rms_norm.LLAMA_RMS_NORM,
    rms_norm.GEMMA_RMS_NORM,
    half_rope.HALF_ROPE,
    half_rope.PARTIAL_HALF_ROPE,
    swiglu.GEGLU,
    linear.PACKED_LINEAR_SWIGLU,
    linear.LINEAR_GEGLU,
    linear.LINEAR_QKV,
    rms_norm.RESIDUAL_LLAMA_RMS_NORM,
    rms_norm.RESIDUAL_GEMMA_RMS_NORM,
    append.APPEND,
)


def explain(op: Callable[..., torch.Tensor] | str, /, *args: Any, **kwargs: Any) -> Decision:
    """Say which kernel ``op(*args, **kwargs)`` would run, or why it would run eager.

    ``op`` is one of this library's ops, or its name. A new signature is verified, as a call would
    do, but no argument is written and nothing is counted.
    """
    for record, function in PUBLIC.items():
        if op is function or (isinstance(op, str) and op == record.name):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            tensors, scalars = bound.args, dict(bound.kwargs)
            if record is rms_norm.RMS_NORM_ROPE:
                tensors = rms_norm.over_heads(*tensors)
            out = scalars.pop("out", None)
            if out is not None:
                dispatch.check_out(record, tensors, out)
            elif local := dispatch.on_shards(record, tensors):
                tensors = local[0]
            return dispatch.choose(record, tensors, tuple(scalars.values()), out).decision
    raise ValueError(f"unknown op {op!r}; valid ops: {', '.join(record.name for record in PUBLIC)}")
