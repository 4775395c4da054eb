"""The rules, in order of preference. A pattern's names are the op's parameters.

``+`` and ``*`` match in either order, which changes no bit. Nothing is ever re-associated.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from portable_fusions import ops
from portable_fusions.compat import traced_value
from portable_fusions.rewrite.patterns import (
    Match,
    Pattern,
    half,
    layer_norm,
    number,
    read_product,
    silu,
    tensor,
)


@dataclass(frozen=True)
class Rule:
    op: Callable[..., torch.Tensor]
    pattern: Pattern
    applies: Callable[[Match], bool] = lambda match: True


def _is_residual(match: Match) -> bool:
    """Tell a residual from the other sums with a product: a shift, or half of a rotation."""
    x, result = match.names["x"], match.steps[0]
    return traced_value(x).shape == traced_value(result).shape and not read_product(x)


x, gate, up, update, scale, shift = map(tensor, ("x", "gate", "up", "update", "scale", "shift"))

RULES = (
    Rule(ops.layer_norm_modulate, layer_norm(x, number("eps")) * (1 + scale) + shift),
    Rule(ops.packed_swiglu, silu(half(x, 0)) * half(x, 1)),
    Rule(ops.swiglu, silu(gate) * up),
    Rule(ops.gated_residual, x + gate * update, applies=_is_residual),
)

# If one of these is left in a graph, a chain probably no longer matches, and the report says so.
TELLTALES = (F.layer_norm, F.silu)
