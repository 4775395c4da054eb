"""Whether eager is still torch's own. A kernel stands for that, and would skip a replacement."""

from __future__ import annotations

import inspect
import types
from collections.abc import Container, Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from portable_fusions.backends import ipex
from portable_fusions.compat import dispatcher, namespaces
from portable_fusions.compat.dispatcher import FINALIZERS, KERNELS, LIBRARIES, MODULES
from portable_fusions.compiler.lowering import LOWERINGS

# The calls that only some kernels stand for, under each ATen op that computes them.
_PARTS = {
    **{name: name for name in ("silu", "gelu", "layer_norm", "rms_norm", "linear")},
    "native_layer_norm": "layer_norm",
    "_fused_rms_norm": "rms_norm",
    **dict.fromkeys(("matmul", "mm", "addmm"), "linear"),
}
# Those that any kernel may stand for, and that a plan may move or drop.
_COMMON = (
    *("add", "sub", "mul", "div", "neg", "pow", "square", "mean", "rsqrt", "cos", "sin", "outer"),
    *("to", "_to_copy", "type_as", "copy_", "clone", "contiguous", "empty_like", "dropout"),
    *("cat", "concat", "concatenate", "stack", "repeat_interleave", "index_select", "arange"),
    *("chunk", "split", "split_with_sizes", "unbind", "slice", "select", "narrow", "expand"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("view_as_real", "view_as_complex"),
)
_FUNCTIONS = *_COMMON, *_PARTS
_COMPILED = tuple(dict.fromkeys((*_FUNCTIONS, *LOWERINGS, "native_group_norm", "convolution")))
_METHODS = (
    *(
        name
        for name, each in vars(namespaces.TENSOR_BASE).items()
        if inspect.ismethoddescriptor(each)
    ),
    *("__neg__", "__pow__", "__rpow__", "__rsub__", "__rtruediv__"),
    *namespaces.TENSOR_FACTS,
)
_PLACES = {
    "torch": (vars(torch), _FUNCTIONS),
    "torch.nn.functional": (vars(F), _FUNCTIONS),
    "torch._C._nn": (vars(namespaces.C_FUNCTIONS[1]), _FUNCTIONS),
    "torch.Tensor": (namespaces.mutable_namespace(torch.Tensor) or {}, _METHODS),
    "torch.nn.Parameter": (namespaces.mutable_namespace(torch.nn.Parameter) or {}, _METHODS),
}
# Most methods are inherited, so they have no entry until they are replaced.
_AT_IMPORT = {place: dict.fromkeys(names) | entries for place, (entries, names) in _PLACES.items()}
_HARMLESS = "numpy"  # IPEX wraps it. No kernel stands for it, and no check calls it


class Eager(NamedTuple):
    """``kernels`` changes with the compiled code that eager runs, and a verdict holds for one.

    ``obstacle`` is why no kernel may run. ``overridden`` has the ATen ops that have a kernel from
    ``torch.library``, which no check can vouch for: it may have an effect, or take only some sizes.
    """

    kernels: Hashable
    obstacle: str | None
    overridden: frozenset[str]
    replaced: tuple[str, ...]  # any function of torch's, since this library was imported

    def override_of(self, calls: Container[str]) -> str | None:
        """Why a kernel that stands for these functions may not run."""
        return _first({each for each in self.overridden if _PARTS.get(each, each) in calls})

    def foreign_override(self, calls: Container[str] | None = None) -> str | None:
        """Why these ops, or any at all, may be neither skipped nor run once more."""
        names = self.overridden - dispatcher.overridden_by_torch()
        return _first({each for each in names if calls is None or each in calls})


def _first(overridden: set[str]) -> str | None:
    return _OVERRIDDEN.format(min(overridden)) if overridden else None


_OVERRIDDEN = "aten::{} has a kernel from torch.library"
_torch, _functional, _nn, _tensor, _parameter = (each for each, _ in _PLACES.values())
_silu, _layer_norm, _rms_norm = F.silu, F.layer_norm, F.rms_norm  # whose code can be swapped
_latest: tuple[Any, Any] = None, None


def eager() -> Eager:
    """As it is now. It is the same object for as long as nothing in it changes."""
    global _latest
    version, (known, state) = namespaces.version_of, _latest
    signs = (  # spelled out, since every call pays for it
        len(MODULES),
        len(LIBRARIES),
        len(KERNELS),
        version(FINALIZERS),
        version(_torch),
        version(_functional),
        version(_nn),
        version(_tensor),
        version(_parameter),
        _silu.__code__,
        _layer_norm.__code__,
        _rms_norm.__code__,
    )
    if signs != known:
        now = _examine()
        state = state if now == state else now
        _latest = signs, state
    return state  # type: ignore[no-any-return]


def as_last_seen() -> Eager:
    """For a caller that has just asked :func:`eager`."""
    return _latest[1]  # type: ignore[no-any-return]


def _examine() -> Eager:
    overridden = dispatcher.overridden()
    obstacles = [f"{name} has been replaced" for name in _replaced()]
    obstacles += [_OVERRIDDEN.format(name) for name in _COMMON if name in overridden]
    kernels = dispatcher.registrations(_COMPILED), ipex.is_imported()
    return Eager(kernels, obstacles[0] if obstacles else None, overridden, tuple(_changed()))


def _changed() -> Iterator[str]:
    for place, (namespace, _) in _PLACES.items():
        for name, value in _AT_IMPORT[place].items():
            now = namespace.get(name)
            is_code = now is not value and (callable(now) or isinstance(now, property))
            if is_code and namespaces.home_of(now) != "torch":
                yield f"{place}.{name}"


def _replaced() -> Iterator[str]:
    """The functions that kernels stand for, and the tensor methods, that are not torch's own."""
    for place, (namespace, names) in _PLACES.items():
        for name in [each for each in names if each in namespace and each != _HARMLESS]:
            if not _is_own(namespace[name], name, _AT_IMPORT[place].get(name)):
                yield f"{place}.{name}"


def _is_own(value: Any, name: str, at_import: Any) -> bool:
    is_function = isinstance(value, types.FunctionType) or inspect.ismethoddescriptor(value)
    if not (is_function or inspect.isbuiltin(value)) or namespaces.home_of(value) != "torch":
        return False
    return value is at_import or getattr(value, "__name__", "").strip("_") == name.strip("_")
