"""Runs a module's own code on operands of our choosing, and notes all else that it depends on."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.models.symbols import CONSTANTS

_ABSENT = object()


@functools.lru_cache(maxsize=256)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(names, *inner)))


class Assumptions:
    """What was read to learn what a module computes. It computes that while they ``hold``.

    ``inlined`` are the modules whose code was followed, and which a fused op would not call.
    ``harmless`` names modules and functions that code may use, beside torch and math.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.inlined: list[torch.nn.Module] = []
        self.harmless: tuple[str, ...] = ()
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._defaults: list[tuple[types.FunctionType, Any]] = []
        self._root, self._kind = id(module), type(module)
        self._own: dict[str, Any] = {}  # no reference to the module, which refers to this
        self._followed: dict[types.FunctionType, bool] = {}
        self._others: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}

    def hold(self, module: torch.nn.Module) -> bool:
        state = module.__dict__
        for key, value in self._own.items():
            if state.get(key, _ABSENT) is not value:
                return False
        for namespace, key, value in self._others.values():
            if namespace.get(key, _ABSENT) is not value:
                return False
        for items, before in self._lists:
            if items != before:
                return False
        for function, defaults in self._defaults:
            if function.__defaults__ is not defaults:
                return False
        return type(module) is self._kind

    def frozen(self, module: torch.nn.Module, key: str) -> tuple[Any, ...]:
        """The items of an attribute that is a tuple, or a list that could change in place."""
        items = self.attribute(module, key)
        if isinstance(items, list):
            self._lists.append((items, list(items)))
        return tuple(items)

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

    def read_globals(self, function: types.FunctionType) -> list[Any]:
        namespace = function.__globals__
        values = [self.read(namespace, key) for key in global_names(function.__code__)]
        return [value for value in values if value is not _ABSENT]

    def follow(self, value: Any) -> bool:
        """Note what a function may call, and say whether it all keeps to torch and to constants.

        Anything else could have an effect, or an answer that changes, and is not even run.
        """
        if isinstance(value, functools.partial):
            return all(map(self.follow, (value.func, *value.args, *value.keywords.values())))
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        is_code = inspect.ismodule(value) or inspect.isroutine(value)
        if is_code and str(home).partition(".")[0] in ("torch", "math"):
            return not _asks_for_state([value.__name__])
        if is_code and value.__name__ in self.harmless:
            return True
        if not isinstance(value, types.FunctionType):
            return type(value) in CONSTANTS or isinstance(value, type)
        if value not in self._followed:
            self._followed[value] = True  # for a function that calls itself
            if value.__defaults__:
                self._defaults.append((value, value.__defaults__))
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            self._followed[value] = not _asks_for_state(value.__code__.co_names) and all(
                map(self.follow, (*self.read_globals(value), *cells))
            )
        return self._followed[value]


def _asks_for_state(names: Iterable[str]) -> bool:
    return any("autocast" in name or name.endswith(("_enabled", "random")) for name in names)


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
            child = assumptions.read(compat.children(module), key)  # such as an activation
            if child not in assumptions.inlined:
                assumptions.inlined.append(child)
            return StandIn(child, {}, assumptions, refuse)
        value = assumptions.attribute(module, key)
        if isinstance(value, types.MethodType) and key not in vars(module):
            return self._bound(value)
        return value if assumptions.follow(value) else refuse()

    def _bound(self, method: types.MethodType) -> Any:
        *_, assumptions, refuse = self._standing_in
        function = method.__func__
        return types.MethodType(function, self) if assumptions.follow(function) else refuse()
