"""Runs a module's own code on operands of our choosing, and notes all else that it depends on."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.models.symbols import CONSTANTS

_ABSENT = object()


def global_names(code: types.CodeType) -> Iterator[str]:
    """Every name that the code may look up in its globals, among others."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


class Assumptions:
    """What was read to learn what a module computes. It computes that while they ``hold``.

    ``inlined`` are the modules whose code was followed, and which a fused op would not call.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.inlined: list[torch.nn.Module] = []
        self._root, self._kind = id(module), type(module)
        self._own: dict[str, Any] = {}  # no reference to the module, which refers to this
        self._others: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}

    def hold(self, module: torch.nn.Module) -> bool:
        state = module.__dict__
        for key, value in self._own.items():
            if state.get(key, _ABSENT) is not value:
                return False
        for namespace, key, value in self._others.values():
            if namespace.get(key, _ABSENT) is not value:
                return False
        return type(module) is self._kind

    def read(self, namespace: Mapping[str, Any], key: str, owner: object = None) -> Any:
        value = namespace.get(key, _ABSENT)
        self._others[id(owner or namespace), key] = namespace, key, value
        return value

    def attribute(self, module: torch.nn.Module, key: str) -> Any:
        """The instance's plain attribute, or else its class's."""
        if id(module) == self._root:
            value = self._own[key] = module.__dict__.get(key, _ABSENT)
        else:
            value = self.read(module.__dict__, key)
        return self.of_class(module, key) if value is _ABSENT else value

    def of_class(self, module: torch.nn.Module, key: str) -> Any:
        values = (self.read(vars(kind), key, kind) for kind in type(module).__mro__)
        value = next((value for value in values if value is not _ABSENT), _ABSENT)
        return types.MethodType(value, module) if isinstance(value, types.FunctionType) else value

    def follow(self, function: Any, *, into_helpers: bool = True) -> None:
        """Note the globals that a function reads, and those of the helpers beside it."""
        if not isinstance(function, types.FunctionType):
            return
        namespace, helpers = function.__globals__, []
        for key in global_names(function.__code__):
            if key in namespace and (id(namespace), key) not in self._others:
                helpers.append(self.read(namespace, key))
        if into_helpers:
            for helper in helpers:
                if getattr(helper, "__globals__", None) is namespace:
                    self.follow(helper)
            for cell in function.__closure__ or ():
                if cell.cell_contents is not function:
                    self.follow(cell.cell_contents)


class StandIn:
    """Takes the place of ``self``. ``given`` replaces its weights and its projections by name.

    Whatever else could change the result or be changed by it is refused.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        given: Mapping[str, Any],
        assumptions: Assumptions,
        refuse: Callable[[], Any],
    ) -> None:
        vars(self)["_standing_in"] = module, given, assumptions, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for super()
        return type(self._standing_in[0])

    def __setattr__(self, key: str, value: Any) -> None:
        self._standing_in[-1]()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, _, assumptions, refuse = self._standing_in
        if type(module).__call__ is not torch.nn.Module.__call__:
            refuse()
        return self._bound(assumptions.of_class(module, "forward"))(*args, **kwargs)

    def __getattr__(self, key: str) -> Any:
        module, given, assumptions, refuse = self._standing_in
        if key in given:
            return given[key]
        if key in compat.children(module):
            return inlined(assumptions.read(compat.children(module), key), assumptions, refuse)
        value = assumptions.attribute(module, key)
        if isinstance(value, types.MethodType) and key not in vars(module):
            return self._bound(value)
        functions = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
        if type(value) not in (*CONSTANTS, *functions):
            refuse()
        assumptions.follow(value)
        return value

    def _bound(self, method: types.MethodType) -> Any:
        self._standing_in[2].follow(method.__func__)
        return types.MethodType(method.__func__, self)


def inlined(module: torch.nn.Module, assumptions: Assumptions, refuse: Callable[[], Any]) -> Any:
    """A stand-in for a module without weights, such as an activation."""
    if module not in assumptions.inlined:
        assumptions.inlined.append(module)
    return StandIn(module, {}, assumptions, refuse)
