"""Backends that other packages add, each by an entry point that is named for its device type."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import device
from portable_fusions.spec import first_line

GROUP = "portable_fusions.backends"
BUILT_IN = {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}  # and Triton's name for each compiler

_POWER_OF_TWO = (
    "a power of two up to 64",
    lambda value: type(value) is int and value in (1, 2, 4, 8, 16, 32, 64),
)
_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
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

    def complaint(self) -> str:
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
    entries = importlib.metadata.entry_points(group=GROUP)
    for entry in sorted(entries, key=lambda each: (each.name, _package(each))):
        if name in (None, entry.name):
            found.append(_load(entry, [each for each in found if not each.problem]))
    return found


def _package(entry: importlib.metadata.EntryPoint) -> str:
    return str(entry.dist.name) if entry.dist else entry.value


def _load(entry: importlib.metadata.EntryPoint, earlier: list[Plugin]) -> Plugin:
    name, package = entry.name, _package(entry)
    owners = dict.fromkeys(BUILT_IN, "portable_fusions") | {p.name: p.package for p in earlier}
    if name in owners:
        return Plugin(name, package, f"{owners[name]} already serves {name}")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a greeting would spoil a command's JSON
            settings = entry.load()
            device.of_type(name)
    except (Exception, SystemExit) as error:
        return Plugin(name, package, f"loading {entry.value} or its devices {_raised(error)}")
    if problem := _problem(settings):
        return Plugin(name, package, problem)
    return Plugin(name, package, **settings)


def _problem(settings: Any) -> str | None:
    if not isinstance(settings, Mapping):
        return f"it is a {type(settings).__name__}, not a dict"
    for key, value in {"target": None, **settings}.items():
        if key not in _KEYS:
            return f"it has an unknown key {key!r}; valid keys: {', '.join(_KEYS)}"
        expected, is_valid = _KEYS[key]
        if not is_valid(value):
            return f"its {key} must be {expected}, not {value!r}"
    return None


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__} ({first_line(error)})"
