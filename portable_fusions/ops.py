"""The public ops. Each is a few lines of eager PyTorch, which the compiler fuses.

They enter below Dynamo, whose call would cost more host time than they do.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions import layout
from portable_fusions.capture import fusing
from portable_fusions.runtime import ledger, obstacles, shards
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.handwritten import Projections
from portable_fusions.runtime.planning import Request
from portable_fusions.runtime.plans import Plan
from portable_fusions.runtime.plugged import Pluggable
from portable_fusions.runtime.shards import Sharding
from portable_fusions.spec import PLAIN, ArgumentError, Decision, Shape, Tensors, Unsupported


def swiglu(
    gate: torch.Tensor, up: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """``F.silu(gate) * up``, with eager's bits.

    ``out`` must have the result's shape, dtype and device, and must not overlap an input.
    """
    return SWIGLU.run((gate, up), (), out)


def packed_swiglu(x: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """:func:`swiglu` of the two halves of the last axis of ``x``, the gate first.

    ``x`` and ``out`` may be column slices of wider tensors; neither is copied.
    """
    return PACKED_SWIGLU.run((x,), (), out)


def gated_residual(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """``x + gate * update``, with eager's bits: the product is rounded before the sum."""
    return GATED_RESIDUAL.run((x, gate, update))


def layer_norm_modulate(
    x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, *, eps: float = 1e-6
) -> torch.Tensor:
    """``F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift``, with eager's bits.

    ``scale`` and ``shift`` broadcast as they do in that expression: for ``x`` of
    ``[batch, tokens, width]``, pass ``[batch, 1, width]`` or ``[batch, tokens, width]``.
    """
    return LAYER_NORM_MODULATE.run((x, scale, shift), (eps,))


def rms_norm_rope(
    x: torch.Tensor,
    weight: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    eps: float = 1e-6,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """``F.rms_norm`` over the last axis, then adjacent pairs rotated in fp32, with eager's bits.

    For ``x`` of ``[batch, tokens, heads, width]`` the tables are ``[tokens, width]`` or
    ``[batch, tokens, width]``. Tables with as many axes as ``x`` broadcast as they are. ``x`` and
    ``out`` may be slices of larger tensors; neither is copied.
    """
    return RMS_NORM_ROPE.run((x, weight, cos, sin), (eps,), out)


def linear_swiglu(
    x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor
) -> torch.Tensor:
    """``F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight)``, with eager's bits.

    Up to 16 rows of bf16 or fp16 take one launch, on the shapes where that proves identical and
    faster on this device. Otherwise the projections are eager's, and one kernel does the rest.
    """
    return LINEAR_SWIGLU.run((x, gate_weight, up_weight))


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def _packed_swiglu(x: torch.Tensor) -> torch.Tensor:
    _require_tensors("packed_swiglu", x=x)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ArgumentError(f"packed_swiglu: x needs a last axis of even width, but is {x.shape}")
    half = x.shape[-1] // 2
    return _swiglu(x[..., :half], x[..., half:])


def _gated_residual(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    return x + gate * update


def _layer_norm_modulate(
    x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float
) -> torch.Tensor:
    _require_tensors("layer_norm_modulate", x=x)
    return F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift


def _rms_norm_rope(
    x: torch.Tensor, weight: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, eps: float
) -> torch.Tensor:
    _require_tensors("rms_norm_rope", x=x, cos=cos, sin=sin)
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ArgumentError(f"rms_norm_rope: x needs a last axis of even width, but is {x.shape}")
    cos, sin = _over_heads("cos", cos, x), _over_heads("sin", sin, x)
    return rotated(F.rms_norm(x, x.shape[-1:], weight, eps), cos, sin)


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(-2)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def _over_heads(name: str, table: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """With an axis for the heads, if it lacks one."""
    table = table.unsqueeze(-2) if 1 < table.ndim < x.ndim else table
    for axis in range(-table.ndim, 0):  # in terms that every version of Dynamo can trace
        if -axis > x.ndim or (table.shape[axis] != 1 and table.shape[axis] != x.shape[axis]):
            raise ArgumentError(
                f"rms_norm_rope: {name}, taken as {table.shape}, does not fit x of {x.shape}: "
                "pass [tokens, width] or [batch, tokens, width] for [batch, tokens, heads, width]"
            )
    return table


def _require_tensors(op: str, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")


class _Expression(Fused):
    def new_plan(self, request: Request) -> Plan:
        if not all(each.numel() for each in request.tensors):  # or `1 + scale` would get a launch
            return request.eager("a tensor is empty")
        return super().new_plan(request)


class _OwnExpression(Pluggable, _Expression):
    pass


class _OwnProjections(Pluggable, Projections):
    pass


class Op:
    """What the public ops add to a :class:`Fused`: ``out``, DTensors, and torch.compile."""

    def __init__(self, fused: Fused, sharding: Sharding | None = None) -> None:
        self.name, self.fused, self._sharding = str(fused.name), fused, sharding
        self._eager = fused.function
        self._into = _Expression(self.name, self._eager_into, fused.calls)

    def _eager_into(self, out: torch.Tensor, *arguments: Any) -> torch.Tensor:
        result = self._eager(*arguments)
        for name in ("shape", "dtype", "device"):
            given, needed = getattr(out, name), getattr(result, name)
            if given != needed:
                raise ArgumentError(
                    f"{self.name}: out has {name} {given}, but the result has {needed}"
                )
        return out.copy_(result)

    def run(self, tensors: Tensors, eps: tuple[Any, ...] = (), out: Any = None) -> torch.Tensor:
        if out is not None:
            self._check_out(tensors, out)
        if not torch.compiler.is_dynamo_compiling():
            reason = obstacles.present() or (eps and _unless_a_number(eps[0]))
            if not reason:
                if out is not None:
                    return self._into((out, *tensors), eps)  # type: ignore[no-any-return]
                if type(tensors[0]) not in PLAIN and (local := self._on_shards(tensors)):
                    return local[1](self.fused(local[0], eps))
                return self.fused(tensors, eps)  # type: ignore[no-any-return]
            ledger.record(self.name, Decision(None, reason))
        return self._eager(*tensors, *eps) if out is None else self._eager_into(out, *tensors, *eps)  # type: ignore[no-any-return]

    def explain(self, tensors: Tensors, eps: tuple[Any, ...], out: Any) -> Decision:
        if out is not None:
            self._check_out(tensors, out)
        if reason := obstacles.present() or (eps and _unless_a_number(eps[0])):
            return Decision(None, reason)
        if out is not None:
            return self._into.plan((out, *tensors), eps).decision
        return self.fused.plan((self._on_shards(tensors) or [tensors])[0], eps).decision

    def _on_shards(self, tensors: Tensors) -> tuple[Tensors, shards.Join] | None:
        return self._sharding and shards.localise(self._sharding, tensors)

    def _check_out(self, tensors: Tensors, out: Any) -> None:
        _require_tensors(self.name, out=out)
        compiling = torch.compiler.is_dynamo_compiling()  # a traced tensor has no address
        for tensor in tensors:
            if tensor is out or (not compiling and layout.overlap(tensor, out)):
                raise ArgumentError(
                    f"{self.name}: out overlaps an input, and inputs are never written"
                )


class _RotatingOp(Op):
    def _on_shards(self, tensors: Tensors) -> tuple[Tensors, shards.Join] | None:
        x, weight, *tables = tensors
        if not all(isinstance(each, torch.Tensor) for each in tensors):
            return None
        # With all of x's axes, so that no second one for the heads is added to the shards.
        tables = [
            t.unsqueeze(-2)[(None,) * (x.ndim - t.ndim - 1)] if 1 < t.ndim < x.ndim else t
            for t in tables
        ]
        return super()._on_shards((x, weight, *tables))


def _unless_a_number(eps: Any) -> str | None:
    is_number = type(eps) in (float, int)
    return None if is_number else f"a {type(eps).__name__} stands where a float is expected"


def _halved(x: Shape) -> Shape:
    if not x or x[-1] % 2:
        raise Unsupported("x has no last axis of even width")
    return (*x[:-1], x[-1] // 2)


def _op(name: str, eager: Callable[..., Any], calls: str, shape: Any, *, rows: bool) -> Op:
    return Op(_OwnExpression(name, eager, calls.split()), Sharding(shape, whole_rows=rows))


SWIGLU = _op("swiglu", _swiglu, "silu", layout.broadcast, rows=False)
PACKED_SWIGLU = _op("packed_swiglu", _packed_swiglu, "silu", _halved, rows=True)
GATED_RESIDUAL = _op("gated_residual", _gated_residual, "", layout.broadcast, rows=False)
LAYER_NORM_MODULATE = _op(
    "layer_norm_modulate", _layer_norm_modulate, "layer_norm", layout.broadcast, rows=True
)
RMS_NORM_ROPE = _RotatingOp(
    _OwnExpression("rms_norm_rope", _rms_norm_rope, ["rms_norm"]),
    Sharding(layout.broadcast, whole_rows=True),
)
LINEAR_SWIGLU = Op(_OwnProjections("linear_swiglu", SWIGLU.fused, "silu"))

# A function's positional parameters are its op's tensors; the others are ``eps`` and ``out``.
PUBLIC: dict[Callable[..., torch.Tensor], Op] = {
    swiglu: SWIGLU,
    packed_swiglu: PACKED_SWIGLU,
    gated_residual: GATED_RESIDUAL,
    layer_norm_modulate: LAYER_NORM_MODULATE,
    rms_norm_rope: RMS_NORM_ROPE,
    linear_swiglu: LINEAR_SWIGLU,
}


def explain(op: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Decision:
    """Say which kernels ``op(*args, **kwargs)`` would run, or why it would run eager.

    ``op`` is a function from :func:`fuse`, one of this library's ops, or such an op's name. A new
    kernel is verified, as a call would do, but nothing is written and nothing is counted.
    """
    if decision := fusing.explain(op, args, kwargs):
        return decision
    for function, record in PUBLIC.items():
        if op is function or (isinstance(op, str) and op == record.name):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            options = dict(bound.kwargs)
            out = options.pop("out", None)
            return record.explain(bound.args, tuple(options.values()), out)
    names = ", ".join(record.name for record in PUBLIC.values())
    raise ValueError(f"unknown op {op!r}; valid ops: {names}, or a function from fuse")
