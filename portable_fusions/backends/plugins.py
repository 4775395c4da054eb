"""Backends and kernels that other packages add, by entry points that are named for a device."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import device
from portable_fusions.spec import first_line

BACKENDS, KERNELS = "portable_fusions.backends", "portable_fusions.kernels"
BUILT_IN = {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}  # and Triton's name for each compiler

_POWER_OF_TWO = (
    "a power of two up to 64",
    lambda value: type(value) is int and value in (1, 2, 4, 8, 16, 32, 64),
)
_Keys = Mapping[str, tuple[str, Callable[[Any], bool]]]
_OPS = "swiglu packed_swiglu gated_residual layer_norm_modulate rms_norm_rope linear_swiglu"
_KERNEL_KEYS: _Keys = dict.fromkeys(_OPS.split(), ("a function", callable))
_BACKEND_KEYS: _Keys = {
    "target": ("Triton's name for the compiler", lambda value: value and isinstance(value, str)),
    "lanes": _POWER_OF_TWO,
    "warps": _POWER_OF_TWO,
    "sums_like": (f"one of {', '.join(BUILT_IN)}", lambda value: value in (None, *BUILT_IN)),
    "refusal": ("a function", lambda value: value is None or callable(value)),
}


@dataclass(frozen=True)
class Plugin:
    """An entry point's settings, or the ``problem`` for which it is skipped."""

    name: str
    package: str
    problem: str | None = None
    target: str = ""
    lanes: int = 32
    warps: int = 4
    sums_like: str | None = None
    refusal: Callable[[torch.device], str | None] | None = None
    group: str = BACKENDS
    kernels: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def complaint(self) -> str:
        if self.group == KERNELS:
            return f"the {self.name} kernels of {self.package} are skipped: {self.problem}"
        return f"the {self.name} backend of {self.package} is skipped: {self.problem}"

    def refuses(self, handle: torch.device) -> str | None:
        try:
            reason = self.refusal and self.refusal(handle)
        except Exception as error:
            return dataclasses.replace(self, problem=f"its refusal {_raised(error)}").complaint()
        return str(reason) if reason else None


def load(name: str | None = None) -> list[Plugin]:
    """Import the plugins for this device type, or all. Of two for one type, the first is kept."""
    found: list[Plugin] = []
    for entry in _entries(BACKENDS, name):
        found.append(_load(entry, [each for each in found if not each.problem]))
    return found


def load_kernels(vendor: str | None = None) -> list[Plugin]:
    """Import the kernels for this vendor or device type, or all."""
    found = []
    for entry in _entries(KERNELS, vendor):
        kernels, problem = _imported(entry)
        problem = problem or _problem(kernels, _KERNEL_KEYS)
        own = {} if problem else dict(kernels)
        found.append(Plugin(entry.name, _package(entry), problem, group=KERNELS, kernels=own))
    return found


@functools.cache
def kernels_for(vendor: str) -> list[Plugin]:
    return warned_of(load_kernels(vendor))


def warned_of(found: list[Plugin]) -> list[Plugin]:
    for plugin in found:
        if plugin.problem:
            warnings.warn(f"portable_fusions: {plugin.complaint()}", RuntimeWarning, stacklevel=2)
    return found


def _entries(group: str, name: str | None) -> list[importlib.metadata.EntryPoint]:
    entries = (x for x in importlib.metadata.entry_points(group=group) if name in (None, x.name))
    return sorted(entries, key=lambda each: (each.name, _package(each)))


def _package(entry: importlib.metadata.EntryPoint) -> str:
    return str(entry.dist.name) if entry.dist else entry.value


def _load(entry: importlib.metadata.EntryPoint, earlier: list[Plugin]) -> Plugin:
    name, package = entry.name, _package(entry)
    owners = dict.fromkeys(BUILT_IN, "portable_fusions") | {p.name: p.package for p in earlier}
    if name in owners:
        return Plugin(name, package, f"{owners[name]} already serves {name}")
    settings, problem = _imported(entry)
    if problem := problem or _problem(settings, _BACKEND_KEYS, required="target"):
        return Plugin(name, package, problem)
    return Plugin(name, package, **settings)


def _imported(entry: importlib.metadata.EntryPoint) -> tuple[Any, str | None]:
    """Its value, or what went wrong."""
    try:
        value = entry.load()
        if entry.group == BACKENDS:
            device.of_type(entry.name)
    except (Exception, SystemExit) as error:
        return None, f"loading {entry.value} or its devices {_raised(error)}"
    return value, None


def _problem(settings: Any, keys: _Keys, required: str | None = None) -> str | None:
    if not isinstance(settings, Mapping):
        return f"it is a {type(settings).__name__}, not a dict"
    for key, value in {**({required: None} if required else {}), **settings}.items():
        if key not in keys:
            return f"it has an unknown key {key!r}; valid keys: {', '.join(keys)}"
        expected, is_valid = keys[key]
        if not is_valid(value):
            return f"its {key} must be {expected}, not {value!r}"
    return None


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__} ({first_line(error)})"
