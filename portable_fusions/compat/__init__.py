"""Every private torch API that the library uses. Those in this file have a public fallback.

The submodules hold the rest, one subject each.
"""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree


def _find(path: str, default: Any = None) -> Any:
    """The attribute of ``torch`` at a dotted path, or the default in a version that lacks it."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return default


_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 0)
_function_modes = _find("_C._len_torch_function_stack", lambda: 0)
_function_mode_at = _find("_C._get_function_stack_at")
_transforms_active = _find("_C._are_functorch_transforms_active", lambda: False)
_jit_tracing = _find("_C._is_tracing", _find("jit.is_tracing"))
_tensor_guard = _find("_C._dynamo.guards.TensorGuards")
_forward_ad = torch.autograd.forward_ad


def release(version: str) -> tuple[int, ...]:
    """The major and minor number, so that a nightly counts as the release that it leads to."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


RELEASE = release(torch.__version__)

_BLAS_SETTINGS = [
    _find(f"_C.{name}")
    for name in (
        "_get_blas_preferred_backend",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_accumulation",
        "_get_deterministic_algorithms",
        "_get_sm_carveout_experimental",
        "_cuda_tunableop_is_enabled",
        "_cuda_getCublasWorkspaceSize",
        "_cuda_getCublasLtWorkspaceSize",
        "_get_mkldnn_deterministic",
        "_get_onednn_allow_tf32",
    )
]


@functools.cache
def _blas_getters() -> list[Callable[[], Any]]:
    getters = []
    for getter in _BLAS_SETTINGS:
        with contextlib.suppress(TypeError, RuntimeError):  # this torch or this machine lacks it
            getter()
            getters.append(getter)
    return getters


def blas_settings() -> tuple[Any, ...]:
    """What a user can change about how the vendor's BLAS sums a 16-bit product."""
    return tuple([getter() for getter in _blas_getters()])


_precision = _find("_C._get_fp32_precision_getter")


def fp32_precision() -> Any:
    """How exactly fp32 products are computed. The public call raises once two APIs are mixed."""
    if _precision is None:
        return torch.get_float32_matmul_precision()
    return _precision("cuda", "matmul"), _precision("mkldnn", "matmul")


def blas_tunes_itself() -> bool:
    """Whether TunableOp is on, which may give a shape another kernel from one call to the next."""
    return hasattr(torch._C, "_cuda_tunableop_is_enabled") and torch.cuda.tunable.is_enabled()


def interception() -> str | None:
    """Name whatever is watching or redefining torch ops here, and so would miss a kernel."""
    if _dispatch_modes():
        return "a TorchDispatchMode"
    if depth := _function_modes():
        # torch.set_default_device is a mode too, but it only touches factory functions.
        for position in range(depth):
            if type(_function_mode_at(position)).__name__ != "DeviceContext":
                return "a TorchFunctionMode"
    if _transforms_active():
        return "a torch.func transform"
    if getattr(_forward_ad, "_current_level", -1) >= 0:
        return "forward-mode autograd"
    if _jit_tracing():
        return "torch.jit.trace"
    return None


def raw_stream_getter(device: torch.device, module: Any) -> Callable[[], int]:
    """A function that gives the driver's handle for the device's current stream."""
    private = _find(f"_C._{device.type}_getCurrentRawStream")
    if private is not None:
        return functools.partial(private, device.index)  # skips building a Stream object
    attribute = "sycl_queue" if device.type == "xpu" else f"{device.type}_stream"
    return lambda: getattr(module.current_stream(device), attribute)


def current_index_getter(device: torch.device, module: Any) -> Callable[[], Any]:
    """A function that gives the index of the current device of this type."""
    getter = _find(f"_C._{device.type}_getDevice", getattr(module, "current_device", None))
    return (lambda: device.index) if getter is None or device.index is None else getter


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """A function that allocates such a tensor. Call it while the device is the current one."""
    private = _find(f"_C._dynamo.guards._empty_strided_{device.type}")
    if private is not None:
        return functools.partial(private, shape, strides, dtype)  # skips the dispatcher
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def likeness(*models: torch.Tensor) -> Callable[..., bool]:
    """A test for tensors that are like these plain ones in all but their data and addresses.

    That covers type, shape, strides, dtype, device, ``requires_grad``, lazy negation and autocast.
    Torch's own guard does it in a tenth of the time that reading those attributes takes, but may
    refuse a tensor that is passed twice.
    """
    if len(set(map(id, models))) < len(models):
        tests = [*map(likeness, models)]
        return lambda *tensors: all(test(t) for test, t in zip(tests, tensors, strict=True))
    with contextlib.suppress(TypeError):
        guard = _tensor_guard(*models, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guard.check  # type: ignore[no-any-return]
    known = [(type(model), _facts(model)) for model in models]
    return lambda *tensors: all(
        type(t) is kind and t.layout == torch.strided and not t.is_nested and _facts(t) == facts
        for t, (kind, facts) in zip(tensors, known, strict=True)
    )


may_be_autocasting = _find("_C._is_any_autocast_enabled", lambda: True)
_has_autocast = functools.cache(torch.amp.is_autocast_available)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """In containers of the same types, transformers' outputs among them."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, if they have one dtype."""
    torch._foreach_copy_(targets, sources)


def is_autocasting(device_type: str) -> bool:
    return _has_autocast(device_type) and torch.is_autocast_enabled(device_type)


def _facts(t: torch.Tensor) -> tuple[Any, ...]:
    return (
        t.shape,
        t.stride(),
        t.dtype,
        t.device,
        t.requires_grad,
        t.is_inference(),
        t.is_neg(),
        t.is_conj(),
        is_autocasting(t.device.type),
    )


def is_dynamo_at_work() -> bool:
    """Whether this thread is tracing, or building guards."""
    return _find("_guards.CompileContext.try_get", lambda: None)() is not None


def with_own_traces(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A copy of the function that shares no traces, limit or knowledge of shapes with another.

    Dynamo files all of those under the code object.
    """
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def traced_value(node: Any) -> Any:
    """The fake value that Dynamo recorded for an FX node, or None."""
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None


def is_polynomial(symbol: Any) -> bool:
    """Of the trace's own symbols: with no rounding, remainder or comparison in it."""
    return isinstance(symbol, torch.SymInt) and bool(symbol.node.expr.is_polynomial())


def present_value(number: Any) -> Any:
    """A traced number as it is in this call, or 1 if torch does not say. This adds no guard."""
    is_traced = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    hint = number.node.hint if is_traced else number
    return 1 if hint is None else hint
