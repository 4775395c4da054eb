"""Runs a module's own code on operands of our choosing, and notes all else that it depends on."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from portable_fusions.capture import watching
from portable_fusions.capture.watching import ABSENT
from portable_fusions.compat import module_state, namespaces
from portable_fusions.regions.symbols import CONSTANTS

_BUILT_INS = (
    *(abs, bool, enumerate, float, getattr, hasattr, int, isinstance, len, list, max, min, range),
    *(reversed, round, slice, sum, super, tuple, zip),
)
_EFFECTS = "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"
_entry = dict.get  # quicker than the method of a subclass
_HANDLERS = "PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"


class Assumptions:
    """What was read to learn what a module computes. It computes that while they hold.

    ``code`` has what does not depend on the instance, so that modules can share it.
    ``inlined`` are the modules whose code was followed, and which a fused op would not call.
    ``harmless`` names packages and functions that code may use, beside torch's ops and math.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.code = watching.Watch()
        self.inlined: list[torch.nn.Module] = []
        self.harmless: tuple[str, ...] = ()
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._root, self._kind = id(module), type(module)
        self._own: dict[str, Any] = {}  # no reference to the module, which refers to this
        self._others: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._parts: dict[int, tuple[torch.nn.Module, type, dict[str, Any]]] = {}
        self._followed: dict[types.FunctionType, bool] = {}

    def test(self) -> Callable[[torch.nn.Module], bool]:
        """Whether they still hold. Every call asks, so the usual case touches little memory."""
        kind, own, holds = self._kind, tuple(self._own.items()), self.code.holds
        others, parts = tuple(self._others.values()), tuple(self._parts.values())
        lists = tuple(self._lists)

        def hold(module: torch.nn.Module) -> bool:
            state = module.__dict__
            for key, value in own:
                if _entry(state, key, ABSENT) is not value:
                    return False
            for namespace, key, value in others:
                if namespace.get(key, ABSENT) is not value:
                    return False
            for part, its_kind, namespace in parts:
                if type(part) is not its_kind or part.__dict__ is not namespace:
                    return False
            for items, before in lists:
                if items != before:
                    return False
            return type(module) is kind and holds()

        return hold

    def read(self, namespace: Mapping[str, Any], key: str) -> Any:
        """An entry of a dict that belongs to this instance."""
        value = namespace.get(key, ABSENT)
        self._others[id(namespace), key] = namespace, key, value
        return value

    def frozen(self, module: torch.nn.Module, key: str) -> tuple[Any, ...]:
        """The items of an attribute that is a tuple, or a list that could change in place."""
        items = self.of_instance(module, key)
        if isinstance(items, list):
            self._lists.append((items, list(items)))
        return tuple(items)

    def of_instance(self, module: torch.nn.Module, key: str) -> Any:
        """Its plain attribute, or else its class's."""
        if id(module) == self._root:
            value = self._own[key] = module.__dict__.get(key, ABSENT)
        else:
            value = self.read(module.__dict__, key)
        inherited = self.of_class(module, key)
        return inherited if value is ABSENT or hasattr(inherited, "__set__") else value

    def of_class(self, module: torch.nn.Module, key: str) -> Any:
        if id(module) != self._root:
            self._parts[id(module)] = module, type(module), module.__dict__
        value, *_ = *self.code.members(type(module), key), ABSENT
        return types.MethodType(value, module) if isinstance(value, types.FunctionType) else value

    def is_called_plainly(self, kind: type) -> bool:
        """Whether calling such a module, and reading its attributes, is as torch wrote it."""
        found = [
            each for name in watching.MODULE_PROTOCOL for each in self.code.members(kind, name)
        ]
        return all(namespaces.home_of(each) in ("torch", "builtins") for each in found)

    def is_torchs(self, function: Any) -> bool:
        """Whether it is torch's own, and so is each function that it names."""
        if not isinstance(function, types.FunctionType):
            return False
        named = [each for each in (function, *self.code.named_by(function)) if callable(each)]
        return all(namespaces.home_of(each) in ("torch", "builtins", "typing") for each in named)

    def follow(self, value: Any) -> bool:
        """Note what a value may lead to, and say whether it all keeps to ops and to constants.

        Anything else could have an effect, or an answer that changes, and is not even run.
        """
        if type(value) is tuple:
            return all(map(self.follow, value))
        if isinstance(value, functools.partial | staticmethod):
            return all(map(self.follow, watching.functions_in(value)))
        if type(value) in CONSTANTS or any(value is each for each in _BUILT_INS):
            return True
        home, name = namespaces.home_of(value), str(getattr(value, "__name__", None))
        if home in ("math", *self.harmless) or name in self.harmless:
            return not isinstance(value, types.ModuleType)
        if isinstance(value, type):  # never Tensor, by which code could tell a symbol from one
            is_error = home == "builtins" and issubclass(value, Exception)
            return is_error or value is torch.device or issubclass(value, torch.nn.Module)
        if home == "torch":
            return namespaces.is_op(value) or self._is_torchs_op(value)
        return isinstance(value, types.FunctionType) and self._follow_function(value)

    def _is_torchs_op(self, function: Any) -> bool:
        is_in_place = namespaces.module_of(function).startswith(("torch.nn.", "torch.functional"))
        return is_in_place and self.is_torchs(function)

    def _follow_function(self, function: types.FunctionType) -> bool:
        if function not in self._followed:
            self._followed[function] = True  # for one that calls itself
            named = self.code.named_by(function)
            self._followed[function] = _only_computes(function.__code__) and all(
                map(self.follow, named)
            )
        return self._followed[function]


def _only_computes(code: types.CodeType) -> bool:
    for (before, _), (step, name) in itertools.pairwise((("", None), *watching.instructions(code))):
        is_nonlocal = step in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars
        goes_around = step == "LOAD_ATTR" and name in ("__class__", "__dict__")  # the stand-in
        tests_identity = step == "IS_OP" and before != "LOAD_CONST"  # which no symbol notices
        if is_nonlocal or goes_around or tests_identity or step in _EFFECTS + _HANDLERS:
            return False
    return True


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
        if not assumptions.is_called_plainly(type(module)):
            refuse()
        return self._bound(assumptions.of_class(module, "forward"))(*args, **kwargs)

    def __getattr__(self, key: str) -> Any:
        module, given, assumptions, refuse = self._standing_in
        is_registered = key in module_state.parameters(module) or key in module_state.children(
            module
        )
        if is_registered and assumptions.of_instance(module, key) is not ABSENT:
            refuse()  # another attribute hides it
        if key in given:
            return given[key]
        if key in module_state.children(module):
            child = assumptions.read(module_state.children(module), key)  # such as an activation
            if child not in assumptions.inlined:
                assumptions.inlined.append(child)
            return StandIn(child, {}, assumptions, refuse)
        value = assumptions.of_instance(module, key)
        if isinstance(value, types.MethodType) and key not in vars(module):
            return self._bound(value)
        return value if assumptions.follow(value) else refuse()

    def _bound(self, method: types.MethodType) -> Any:
        *_, assumptions, refuse = self._standing_in
        function = method.__func__
        return types.MethodType(function, self) if assumptions.follow(function) else refuse()
