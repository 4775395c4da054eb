"""The rules, in order of preference.

``+`` and ``*`` match in either order, which changes no bit. Nothing is ever re-associated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from portable_fusions.compat import present_size, traced_value
from portable_fusions.ops.layer_norm import (
    LAYER_NORM_MODULATE,
    LAYER_NORM_MODULATE_FP32,
    MODULATE,
    RESIDUAL_LAYER_NORM_MODULATE,
)
from portable_fusions.ops.parts import GELU_TANH
from portable_fusions.ops.residual import GATED_RESIDUAL, GATED_RESIDUAL_FP32
from portable_fusions.ops.rms_norm import (
    CAST_RMS_NORM,
    CAST_RMS_NORM_COMPLEX_ROPE,
    RMS_NORM,
    RMS_NORM_ROPE,
    is_head,
)
from portable_fusions.ops.rope import COMPLEX_ROPE, ROPE, STRIDED_ROPE
from portable_fusions.ops.swiglu import PACKED_SWIGLU, SWIGLU
from portable_fusions.rewrite import steps
from portable_fusions.rewrite.concatenation import has_place
from portable_fusions.rewrite.nodes import calls, same
from portable_fusions.rewrite.patterns import Match, Pattern, Typed, read_product
from portable_fusions.rewrite.steps import (
    cast,
    every_other,
    fused,
    half,
    layer_norm,
    rms_norm,
    silu,
    widened,
)
from portable_fusions.spec import Op


@dataclass(frozen=True)
class Rule:
    """``tensors`` names the op's tensors in order; ``eps``, if matched, is its scalar.

    Unless ``as_written``, the op equals the chain only for the dtypes that its kernels take, and
    with a result of the shape and dtype of x.
    """

    op: Op
    tensors: str
    pattern: Pattern
    applies: Callable[[Match], bool] = lambda match: True
    as_written: bool = False

    def fits(self, match: Match) -> bool:
        if not self.as_written:
            first, *_ = operands = [traced_value(match.names[n]) for n in self.tensors.split()]
            result = traced_value(match.steps[0])
            if not self.op.takes([*(each.dtype for each in operands), result.dtype]):
                return False
            if not same(first.shape, result.shape):
                return False
        return self.applies(match)


def _is_residual(match: Match) -> bool:
    """Tell a residual from the other sums with a product: a shift, or half of a rotation."""
    x, result = match.names["x"], match.steps[0]
    return same(traced_value(x).shape, traced_value(result).shape) and not read_product(x)


def _is_narrowed(match: Match) -> bool:
    return calls(match.steps[0], "to")


def _has_vector_weight(match: Match) -> bool:
    x, weight = (traced_value(match.names[name]) for name in ("x", "weight"))
    return x.ndim > 0 and same(weight.shape, x.shape[-1:])


def _are_many_heads(match: Match) -> bool:
    shape = [present_size(size) for size in traced_value(match.names["x"]).shape]
    return is_head(shape[-1]) and math.prod(shape) >= 2**19


x, gate, up, update, scale, shift, weight, cos, sin = map(
    steps.tensor, ("x", "gate", "up", "update", "scale", "shift", "weight", "cos", "sin")
)
turns, eps = steps.complex_tensor("turns"), steps.number("eps")
a, b, even_cos, odd_sin = (every_other(*part) for part in ((x, 0), (x, 1), (cos, 0), (sin, 1)))
rstd = steps.rsqrt(steps.row_mean(widened(x) ** 2) + eps)

# fmt: off
CHAINS = (
    Rule(ROPE, "x cos sin", cast(widened(x) * cos + widened(steps.stacked(-b, a)) * sin, "x")),
    Rule(STRIDED_ROPE, "x cos sin",
         steps.interleaved(x, a * even_cos - b * odd_sin, a * odd_sin + b * even_cos)),
    Rule(COMPLEX_ROPE, "x turns", cast(steps.complex_product(widened(x), turns), "x")),
    Rule(CAST_RMS_NORM, "x weight", cast((x | widened(x)) * rstd, "x") * weight,
         _has_vector_weight),
    Rule(LAYER_NORM_MODULATE_FP32, "x scale shift",
         cast(layer_norm(widened(x), eps) * (1 + scale) + shift, "x"), _is_narrowed),
    Rule(LAYER_NORM_MODULATE, "x scale shift", layer_norm(x, eps) * (1 + scale) + shift,
         as_written=True),
    Rule(MODULATE, "x scale shift", x * (1 + scale) + shift),
    Rule(PACKED_SWIGLU, "x", silu(half(x, 0)) * half(x, 1), as_written=True),
    Rule(SWIGLU, "gate up", silu(gate) * up, as_written=True),
    Rule(GELU_TANH, "x", steps.gelu_tanh(x), lambda match: has_place(match.steps[0])),
    Rule(GATED_RESIDUAL_FP32, "x gate update",
         cast(widened(x) + Typed((widened(update) | update) * gate, torch.float32), "x"),
         _is_narrowed),
    Rule(GATED_RESIDUAL, "x gate update", x + gate * update, _is_residual, as_written=True),
)

# These run once rotations have been split over concatenations, and so stand beside their norms.
MERGERS = (
    Rule(RMS_NORM_ROPE, "x weight cos sin", fused(ROPE, rms_norm(x, weight, eps), cos, sin)),
    Rule(RMS_NORM, "x weight", rms_norm(x, weight, eps), _are_many_heads),
    Rule(CAST_RMS_NORM_COMPLEX_ROPE, "x weight turns",
         fused(COMPLEX_ROPE, fused(CAST_RMS_NORM, x, weight, eps), turns)),
    Rule(RESIDUAL_LAYER_NORM_MODULATE, "x gate update scale shift",
         fused(LAYER_NORM_MODULATE, fused(GATED_RESIDUAL, x, gate, update), scale, shift, eps)),
)
# fmt: on
