"""The chains that ``info``, ``verify`` and ``bench`` run, each with typical operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions import fuse, ops
from portable_fusions.cli.workloads import chains
from portable_fusions.cli.workloads.chains import Chain, Example, Make
from portable_fusions.runtime import obstacles
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.handwritten import APPEND, GATED, LINEAR_QKV
from portable_fusions.spec import Decision, Tensors

EPS = (1e-6,)
Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Case:
    """``fused`` takes an ``example``'s tensors and then the ``numbers``.

    A product has ``weights``: from a result's columns, each weight's rows. ``is_traced`` cases are
    timed through :func:`fuse`.
    """

    fused: Fused
    example: Example
    numbers: tuple[float, ...] = ()
    weights: Callable[[int], tuple[int, ...]] | None = None
    is_traced: bool = False

    @property
    def name(self) -> str:
        return str(self.fused.name)

    def eager(self, *tensors: Tensor) -> Any:
        return self.fused.function(*tensors, *self.numbers)

    def expected(self, tensors: Tensors) -> Tensors:
        result = self.eager(*tensors)
        return result if isinstance(result, tuple) else (result,)

    def decision(self, tensors: Tensors) -> Decision:
        reason = obstacles.present()
        return Decision(None, reason) if reason else self.fused.plan(tensors, self.numbers).decision

    def as_users_call_it(self) -> Callable[..., Any]:
        """A function of the tensors."""
        numbers = self.numbers
        for function, op in ops.PUBLIC.items():
            if op.fused is self.fused:
                return functools.partial(function, eps=numbers[0]) if numbers else function
        if self.is_traced:
            return fuse(self.fused.function)
        return lambda *tensors: (
            self.eager(*tensors) if obstacles.present() else self.fused(tensors, numbers)
        )

    def product(self, make: Make, rows: int, columns: int, depth: int) -> Tensors:
        """Operands whose projections have a standard deviation of one."""
        assert self.weights is not None
        return make(rows, 1, depth), *(make(n, depth) * depth**-0.5 for n in self.weights(columns))


def _shaped(pattern: str) -> Example:
    """x: tokens; X: twice as wide; g: one for all tokens; f: that in fp32; w: a weight."""

    def example(make: Make, tokens: int, width: int) -> Tensors:
        shapes = {"x": (1, tokens, width), "X": (1, tokens, 2 * width), "w": (width,)}
        made = ((each, make(*shapes.get(each, (1, 1, width)))) for each in pattern)
        return tuple(tensor.float() / 3 if each == "f" else tensor for each, tensor in made)

    return example


def _heads(pattern: str) -> Example:
    """x: queries inside a packed projection; w: a weight; c, s: real tables; t: a complex one."""

    def example(make: Make, tokens: int, width: int) -> Tensors:
        x, weight = chains.RMS_NORM.example(make, tokens, width)
        angles = make(1, tokens, 1, x.shape[-1] // 2).float()
        cos, sin = (each.repeat_interleave(2, dim=-1) for each in (angles.cos(), angles.sin()))
        made = {
            "x": x,
            "w": weight,
            "c": cos,
            "s": sin,
            "t": torch.complex(angles.cos(), angles.sin()),
        }
        return tuple(made[each] for each in pattern)

    return example


def _cache(make: Make, tokens: int, width: int) -> Tensors:
    head = chains.head_width(width)
    return tuple(make(1, width // head, length, head) for length in (tokens, tokens, 1, 1))


_layer_norm_modulate = ops.LAYER_NORM_MODULATE.fused.function


def residual_layer_norm_modulate(x: Tensor, gate: Tensor, update: Tensor, *rest: Any) -> Tensors:
    total = x + gate * update
    return total, _layer_norm_modulate(total, *rest)


def layer_norm_modulate_fp32(x: Tensor, *rest: Any) -> Any:
    return _layer_norm_modulate(x.float(), *rest).to(x.dtype)


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * (1 + scale) + shift


def gated_residual_fp32(x: Tensor, gate: Tensor, update: Tensor) -> Tensor:
    return (x.float() + update.float() * gate).to(x.dtype)


def cast_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)).to(
        weight.dtype
    ) * weight


def cast_rms_norm_complex_rope(x: Tensor, weight: Tensor, turns: Tensor, eps: float) -> Tensor:
    return complex_rope(cast_rms_norm(x, weight, eps), turns)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return ops.rotated(x, cos, sin)


def strided_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., 0::2], sin[..., 1::2]
    result = torch.empty_like(x)
    result[..., 0::2] = a * cos - b * sin
    result[..., 1::2] = a * sin + b * cos
    return result


def complex_rope(x: Tensor, turns: Tensor) -> Tensor:
    product = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns
    return torch.view_as_real(product).flatten(-2).to(x.dtype)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def packed_geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


def residual_layer_norm(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + update, x.shape[-1:], weight, bias, 1e-12)


def t5_norm(x: Tensor, weight: Tensor) -> Tensor:
    variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
    return weight * (x * torch.rsqrt(variance + 1e-6)).to(weight.dtype)


def type_as_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x) * weight


def clamped_swiglu(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


def tanh_gated_norm(x: Tensor, gate: Tensor, update: Tensor, weight: Tensor) -> Tensor:
    return x + torch.tanh(gate) * F.rms_norm(update, update.shape[-1:], weight, 1e-6)


def _case(function: Callable[..., Any], example: Example, numbers: tuple[float, ...] = ()) -> Case:
    return Case(Fused(function.__name__, function), example, numbers)


def _traced(function: Callable[..., Any], pattern: str) -> Case:
    return Case(Fused(function.__name__, function), _shaped(pattern), is_traced=True)


def _chain(chain: Chain, numbers: tuple[float, ...] = ()) -> Case:
    return Case(chain.fused, chain.example, numbers)


def _product(fused: Fused, weights: Callable[[int], tuple[int, ...]]) -> Case:
    def example(make: Make, tokens: int, width: int) -> Tensors:
        return case.product(make, min(tokens, 8), width, width)

    case = Case(fused, example, weights=weights)
    return case


CASES = (
    _chain(chains.SWIGLU),
    _chain(chains.PACKED_SWIGLU),
    Case(ops.GATED_RESIDUAL.fused, _shaped("xgx")),
    Case(ops.LAYER_NORM_MODULATE.fused, _shaped("xgg"), EPS),
    Case(ops.RMS_NORM_ROPE.fused, _heads("xwcs"), EPS),
    _product(ops.LINEAR_SWIGLU.fused, lambda columns: (columns, columns)),
    _case(residual_layer_norm_modulate, _shaped("xgxgg"), EPS),
    _case(layer_norm_modulate_fp32, _shaped("xff"), EPS),
    _case(modulate, _shaped("xgg")),
    _case(gated_residual_fp32, _shaped("xfx")),
    _chain(chains.RMS_NORM, EPS),
    _case(cast_rms_norm, _heads("xw"), EPS),
    _case(cast_rms_norm_complex_rope, _heads("xwt"), EPS),
    _case(rope, _heads("xcs")),
    _case(strided_rope, _heads("xcs")),
    _case(complex_rope, _heads("xt")),
    _case(gelu_tanh, _shaped("x")),
    _case(copy, _shaped("x")),
    _chain(chains.LLAMA_RMS_NORM, EPS),
    _chain(chains.GEMMA_RMS_NORM, EPS),
    _chain(chains.HALF_ROPE),
    _chain(chains.PARTIAL_HALF_ROPE),
    _chain(chains.GEGLU),
    _product(GATED["silu", 1], lambda columns: (2 * columns,)),
    _product(GATED["gelu", 2], lambda columns: (columns, columns)),
    _product(LINEAR_QKV, lambda columns: (columns, -(-columns // 4), -(-columns // 4))),
    _chain(chains.RESIDUAL_LLAMA_RMS_NORM, EPS),
    _chain(chains.RESIDUAL_GEMMA_RMS_NORM, EPS),
    Case(APPEND, _cache),
    _traced(packed_geglu, "X"),
    _traced(residual_layer_norm, "xxww"),
    _traced(t5_norm, "xw"),
    _traced(type_as_rms_norm, "xw"),
    _traced(clamped_swiglu, "X"),
    _traced(tanh_gated_norm, "xgxw"),
)
BY_NAME = {case.name: case for case in CASES}


def _primitive(name: str, function: Callable[..., Tensor], pattern: str = "x") -> Case:
    return Case(Fused(name, function), _shaped(pattern))


# Those whose spelling or order depends on the vendor, for `verify`.
PRIMITIVES = (
    *(
        _primitive(name, getattr(torch, name))
        for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "erf", "sqrt", "rsqrt", "sigmoid")
    ),
    *(_primitive(name, getattr(F, name)) for name in ("gelu", "relu", "softplus", "mish")),
    _primitive("div", lambda x: x / 3),
    _primitive("pow", lambda x: x**3),
    _primitive("add", lambda x, y: torch.add(x, y, alpha=0.3), "xx"),
    _primitive("maximum", torch.maximum, "xx"),
    _primitive("addcmul", torch.addcmul, "xxx"),
    _primitive("lerp", torch.lerp, "xxx"),
    _primitive("sum", lambda x: x.sum(-1)),
    _primitive("mean", lambda x: x.mean(-1)),
    _primitive("amax", lambda x: x.amax(-1)),
    _primitive("vector_norm", lambda x: torch.linalg.vector_norm(x, dim=-1)),
)
