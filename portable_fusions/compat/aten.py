"""Hearing the ATen ops that eager makes of a call, and reading their schemas."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode"]

_CONVOLUTION = torch.convolution  # which reads its many arguments in a third of the time


class Listener(TorchDispatchMode):
    """A subclass's ``hear`` is given each op, once autocast and the composite ops are behind."""

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.hear(op, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first op imports Dynamo, which takes seconds


class Schema(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}


@functools.cache
def schema_of(op: Any) -> Schema:
    """An op that changes only a tensor's shape in place has written nothing."""
    arguments, is_reshape = op._schema.arguments, torch.Tag.inplace_view in op.tags
    return Schema(
        op._schema.name.partition("::")[2],
        tuple(each.name for each in arguments),
        {each.name: each.default_value for each in arguments if each.has_default_value()},
        tuple(
            a.name for a in arguments if a.alias_info and a.alias_info.is_write and not is_reshape
        ),
    )


def returns_several(op: Any) -> bool:
    returns = op._schema.returns
    return len(returns) > 1 or "List" in str(returns[0].type)


def unwrapped(op: Any) -> Any:
    """What calling it calls, without the Python on the way."""
    return _CONVOLUTION if op is torch.ops.aten.convolution.default else op._op


def storage_of(tensor: torch.Tensor) -> Hashable:
    """Equal for views of one storage. It keeps no memory alive, and is never given to another."""
    return StorageWeakRef(tensor.untyped_storage())


def indexed(tensor: Any, index: Any) -> Any:
    """``tensor[index]``. That would fix a symbolic number among slices to its present value."""
    parts = index if type(index) is tuple else (index,)
    places = [i for i, each in enumerate(parts) if isinstance(each, torch.SymInt)]
    others = {type(each) for each in parts} - {torch.SymInt, slice, type(None), type(...), int}
    if len(places) != 1 or others:
        return tensor[index]
    before, after = parts[: places[0]], parts[places[0] + 1 :]
    ahead, behind = (sum(type(each) is not int for each in side) for side in (before, after))
    axis = -1 - behind if any(each is ... for each in before) else ahead
    return tensor[(*before, slice(None), *after)].select(axis, parts[places[0]])


def adds_bias_apart(*convolution: Any) -> bool:
    """Whether eager adds the bias to the rounded result, given that ATen op's arguments."""
    backend: Any = torch._C._select_conv_backend(*convolution)
    return backend.name in ("Cudnn", "CudnnTranspose")


def _getters(*names: str) -> list[Any]:
    return [getter for name in names if (getter := getattr(torch._C, f"_get_{name}", None))]


_OF_ATTENTION = _getters(
    *("flash_sdp_enabled", "mem_efficient_sdp_enabled", "cudnn_sdp_enabled", "math_sdp_enabled"),
    *("overrideable_sdp_enabled", "sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction"),
)
_OF_CONVOLUTIONS = _getters(
    *("cudnn_enabled", "cudnn_depthwise_kernel", "mkldnn_enabled", "deterministic_algorithms"),
    *("cudnn_benchmark", "cudnn_deterministic", "mkldnn_deterministic", "miopen_immediate"),
    "onednn_allow_tf32",
)
if hasattr(torch._C, "_get_fp32_precision_getter"):  # the older getter raises once this one is used
    _OF_CONVOLUTIONS.append(functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv"))
else:
    _OF_CONVOLUTIONS.append(torch._C._get_cudnn_allow_tf32)
_GETTERS = *_OF_ATTENTION, *_OF_CONVOLUTIONS


def backend_settings() -> list[Any]:
    """What decides which ops and kernels eager makes of attention or a convolution."""
    return [getter() for getter in _GETTERS]


def convolution_settings() -> tuple[Any, ...]:
    return tuple([getter() for getter in _OF_CONVOLUTIONS])


times_convolutions = torch._C._get_cudnn_benchmark
below_autocast = torch._C._DisableAutocast
