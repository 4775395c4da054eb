"""Twins of a decoder's layers, whose calls to an attention function can be taken over."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from portable_fusions.capture import bytecode
from portable_fusions.compat import module_state
from portable_fusions.replay import steps

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


class Lookup(NamedTuple):
    """How a module asked transformers for its attention function."""

    registry: Any
    arguments: tuple[Any, ...]

    def function(self) -> Any:
        return self.registry.get_interface(*self.arguments)


class _Registry:
    def __init__(self, real: Any, listen: Callable[..., Any]) -> None:
        self._real, self._listen = real, listen

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __getitem__(self, key: str) -> Any:
        return self._real[key]

    def __contains__(self, key: str) -> bool:
        return key in self._real

    def get_interface(self, *arguments: Any, **options: Any) -> Any:
        if options:
            return self._real.get_interface(*arguments, **options)
        return functools.partial(self._listen, Lookup(self._real, arguments))


def overheard(module: torch.nn.Module, listen: Callable[..., Any]) -> Any:
    """What to call in the module's place.

    ``listen`` is then called for each attention function, with its lookup before its arguments.
    """
    own = type(module).forward
    code = getattr(inspect.unwrap(own), "__code__", None)
    if code and _REGISTRY in bytecode.global_names(code):
        forward = functools.partial(_rebuilt(own, listen), module)
        return steps.twin(module, forward=forward)
    children = module_state.children(module)
    twins = {
        name: child if child is None else overheard(child, listen)
        for name, child in children.items()
    }
    return module if twins == children else steps.twin(module, _modules=twins)


def _rebuilt(function: Any, listen: Callable[..., Any]) -> Any:
    """Its code, and that of its decorators, over a copy of its globals."""
    namespace, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        own = types.CellType(_rebuilt(inner, listen))
        cells = tuple(own if cell.cell_contents is inner else cell for cell in cells)
    else:
        namespace = {**namespace, _REGISTRY: _Registry(namespace[_REGISTRY], listen)}
    twin = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
