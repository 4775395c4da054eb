"""Chains that language models have, for the cases of the command line.

``example`` builds typical operands from a function like ``randn``, a count of tokens and a width.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from portable_fusions import ops
from portable_fusions.runtime.fused import Fused
from portable_fusions.spec import Tensors

Make = Callable[..., torch.Tensor]
Example = Callable[[Make, int, int], Tensors]


class Chain(NamedTuple):
    fused: Fused
    example: Example

    @property
    def name(self) -> str:
        return str(self.fused.name)


def head_width(width: int) -> int:
    return max(size for size in range(2, 129, 2) if width % size == 0)


def _rows(count: int, times: int = 1) -> Example:
    return lambda make, tokens, width: tuple(make(1, tokens, times * width) for _ in range(count))


def _weighted(count: int) -> Example:
    return lambda make, tokens, width: (*_rows(count)(make, tokens, width), make(width))


def _heads(make: Make, tokens: int, width: int) -> Tensors:
    """The queries inside a packed projection, and a weight."""
    head = head_width(width)
    return make(1, tokens, 3 * width)[..., :width].unflatten(-1, (-1, head)), make(head)


def _unit(x: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _llama_normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return weight * _unit(x.float(), eps).to(x.dtype)


def _gemma_normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (_unit(x.float(), eps) * (1.0 + weight.float())).to(x.dtype)


def _normed(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _after_residual(norm: Chain) -> Chain:
    def joined(x: torch.Tensor, update: torch.Tensor, *rest: Any) -> Tensors:
        total = x + update
        return total, norm.fused.function(total, *rest)

    return Chain(Fused(f"residual_{norm.name}", joined), _weighted(2))


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def _whole(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _partial(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    turned = cos.shape[-1]
    parts = [[_rotated(x[..., :turned], cos, sin), x[..., turned:]] for x in (q, k)]
    return torch.cat(parts[0], dim=-1), torch.cat(parts[1], dim=-1)


def _turning(eighths: int) -> Example:
    """Four queries to a key, with so many eighths of each head turned."""

    def example(make: Make, tokens: int, width: int) -> Tensors:
        head = head_width(width)
        q, k = (
            make(1, tokens, n, head).transpose(1, 2)
            for n in (width // head, -(-width // 4 // head))
        )
        angles = make(1, tokens, max(1, eighths * head // 16)).repeat(1, 1, 2)
        return q, k, angles.cos(), angles.sin()

    return example


def _geglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.gelu(gate, approximate="tanh") * up


RMS_NORM = Chain(Fused("rms_norm", _normed, ["rms_norm"]), _heads)
LLAMA_RMS_NORM = Chain(Fused("llama_rms_norm", _llama_normed), _weighted(1))
GEMMA_RMS_NORM = Chain(Fused("gemma_rms_norm", _gemma_normed), _weighted(1))
RESIDUAL_LLAMA_RMS_NORM = _after_residual(LLAMA_RMS_NORM)
RESIDUAL_GEMMA_RMS_NORM = _after_residual(GEMMA_RMS_NORM)
HALF_ROPE = Chain(Fused("half_rope", _whole), _turning(8))
PARTIAL_HALF_ROPE = Chain(Fused("partial_half_rope", _partial), _turning(6))
SWIGLU = Chain(ops.SWIGLU.fused, _rows(2))
PACKED_SWIGLU = Chain(ops.PACKED_SWIGLU.fused, _rows(1, times=2))
GEGLU = Chain(Fused("geglu", _geglu, ["gelu"]), _rows(2))
