"""Some of eager's ops do a copy or an addition inside. Spelled apart, that can join a kernel.

Each spelling is a guess, which a plan's first call holds to the op itself. It must not use a
composite op, which a listener would hear whole at that depth.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from portable_fusions.compat import aten
from portable_fusions.compiler.lowering import LOWERINGS

_ops = torch.ops.aten


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    if x.ndim == 3 and not x.is_contiguous():
        return _ops.convolution(_dense(x), weight, bias, *rest)
    if bias is None or not aten.adds_bias_apart(x, weight, bias, *rest):
        return None
    return _ops.convolution(x, weight, None, *rest).add_(bias.view(-1, *[1] * (x.ndim - 2)))


def _norm(op: Any) -> Callable[..., Any]:
    return lambda x, *rest: op(_dense(x), *rest) if x.ndim and x.stride(-1) > 1 else None


def _safe_softmax(x: Tensor, axis: int) -> Any:
    """Of attention's math backend. A row that is masked whole gives zeros."""
    is_masked = x == -math.inf
    return _ops._softmax(x, axis, False).masked_fill_(is_masked.all(axis, keepdim=True), 0)


def spelled_apart(listener: aten.Listener, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result, from ops that the listener hears in turn. None if it stays whole."""
    name = aten.schema_of(op).name
    spelling = _norm(op) if name in _NORMS else _SPELLINGS.get(name)
    if spelling is None or kwargs:
        return None
    with listener:
        return spelling(*args)


_NORMS = "native_layer_norm", "_fused_rms_norm"
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "_safe_softmax": _safe_softmax,
}


class _Names(aten.Listener):
    def __init__(self) -> None:
        super().__init__()
        self.heard: set[str] = set()

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.heard.add(aten.schema_of(op).name.removesuffix("_"))
        result = spelled_apart(self, op, args, kwargs)
        return op(*args, **kwargs) if result is None else result


def has_steps_inside(call: Callable[[], Any], fake: Any) -> bool:
    """Whether eager does more than a product or a fused attention, on tensors like this one."""
    try:
        with torch.inference_mode(False), torch.no_grad(), fake.fake_mode, _Names() as names:
            call()
    except RuntimeError:  # it needs the autocast of the code around it
        return False
    is_fused = any("attention" in name for name in names.heard)
    return not is_fused and not names.heard.isdisjoint(LOWERINGS)
