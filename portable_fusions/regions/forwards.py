"""The object that stands in for a patched module's ``forward``, and when it must stand aside."""

from __future__ import annotations

import abc
import copy
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from portable_fusions import compat, costs
from portable_fusions.compat import module_state
from portable_fusions.kernels import threads
from portable_fusions.regions.finding import has_method, modules_of
from portable_fusions.runtime import ledger
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.spec import Decision

Part = TypeVar("Part", bound="Group")
_HOLDERS = 4  # of a __dict__: its module, the stand-in, that one's callback, and whoever counts

# Kept beside the modules, since a hook library may bury our forward under its own. Weakly, if the
# module holds it: through a user's hook it can lead back to the module.
_forwards: weakref.WeakKeyDictionary[torch.nn.Module, Callable[[], Forward | None]]
_forwards = weakref.WeakKeyDictionary()


def forward_of(module: torch.nn.Module) -> Forward | None:
    return _forwards[module]() if module in _forwards else None


def forget(module: torch.nn.Module) -> None:
    del _forwards[module]


class Group:
    """What one model's patched modules of one kind share. A copy starts afresh.

    ``parts`` are the groups of the modules inside these that have been patched apart.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_part = self.has_run = self.has_fused = False
        self.parts: dict[Hashable, Any] = {}
        self.account = costs.Account()
        self.instances: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        twin = type(self)(self.name)
        twin.is_part, twin.parts = self.is_part, copy.deepcopy(self.parts, memo)
        return twin

    def summary(self) -> Outcome | None:
        """What has become of their code, or None if it has not been looked at."""
        return None

    def part(self, key: Hashable, kind: type[Part], name: str) -> Part:
        part: Part = self.parts.get(key) or self.parts.setdefault(key, kind(name))
        part.is_part = True
        return part

    def with_parts(self) -> Iterator[Group]:
        yield self
        for part in list(self.parts.values()):
            yield from part.with_parts()


def _of_the_method(name: str) -> Any:
    return property(lambda forward: getattr(forward._method(), name))


class Forward(abc.ABC):
    """Stands in a module's ``__dict__`` as ``forward``, and passes for the bound method there.

    Without a group it only passes calls on. ``skipped`` is why it was not put there.
    """

    # No __dict__, which functools.wraps would copy into a hook library's wrapper.
    __slots__ = (
        *("__name__", "__qualname__", "__weakref__", "_function", "_kind", "_module", "_state"),
        *("_class_namespace", "group", "skipped"),
    )

    def __new__(cls, first: Any, *args: Any, **kwargs: Any) -> Any:
        """``weakref.WeakMethod`` makes a method anew by calling its type with a function."""
        is_ours = isinstance(first, torch.nn.Module)
        return super().__new__(cls) if is_ours else types.MethodType(first, *args)

    def __init__(
        self, module: torch.nn.Module, group: Group | None, skipped: str | None = None
    ) -> None:
        # Weakly, so that `del model` frees its memory at once. Whoever still holds this then gets
        # the module back from its class and its attributes, as a method would have kept it alive.
        state = {} if skipped else vars(module)  # `_forwards` holds those, and must not hold this
        self._module: Callable[[], Any] = weakref.ref(module, lambda _: state.pop("forward", None))
        self._kind, self._state, self._function = type(module), state, type(module).forward
        # Newer versions of Dynamo cannot look a method up on a class marked allow_in_graph.
        self._class_namespace = next(vars(k) for k in type(module).__mro__ if "forward" in vars(k))
        self.__name__ = getattr(self._function, "__name__", "forward")
        self.__qualname__ = getattr(self._function, "__qualname__", "forward")
        self.group = group
        self.skipped = skipped
        if group:
            group.instances.add(module)
        _forwards[module] = (lambda: self) if skipped else weakref.ref(self)

    def retire(self) -> None:
        """From now on it is the plain method, for whoever still holds it."""
        module, self.group = self._owner(), None
        if self._state.get("forward") is not self and not self.skipped:
            self._module = lambda: module

    def _owner(self) -> Any:
        module = self._module()
        if module is None:
            module = object.__new__(self._kind)
            module.__dict__ = self._state
            self._module = lambda: module
        return module

    def _method(self) -> types.MethodType:
        module = self._owner()
        is_in_place = self._state.get("forward") is self
        return types.MethodType(type(module).forward if is_in_place else self._function, module)

    # What inspect, TorchScript and torch.export read. A __getattr__ would slow every call.
    __self__, __func__, __code__ = map(_of_the_method, ("__self__", "__func__", "__code__"))
    __globals__, __closure__ = map(_of_the_method, ("__globals__", "__closure__"))
    __defaults__, __kwdefaults__ = map(_of_the_method, ("__defaults__", "__kwdefaults__"))
    __wrapped__ = _of_the_method("__wrapped__")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For ``inspect.ismethod``. Dynamo would go on to read a real method's fields."""
        return type(self) if compat.is_dynamo_at_work() else types.MethodType

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        module, group = copy.deepcopy((self._owner(), self.group), memo)
        return forward_of(module) or type(self)(module, group)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle as the class's own method: a saved model is unpatched, and loads without us."""
        return getattr, (self._owner(), "forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            module = self._owner()
        if torch.compiler.is_dynamo_compiling():
            return self._class_namespace["forward"](module, *args, **kwargs)
        if sys.getrefcount(self._state) > _HOLDERS:  # another module may have this very __dict__
            caller = sys._getframe(1).f_locals.get("self")
            if caller is not module and getattr(caller, "__dict__", None) is self._state:
                return type(caller).forward(caller, *args, **kwargs)  # type: ignore[union-attr]
        group = self.group
        if group is None:
            return self._method()(*args, **kwargs)
        token, group.has_run = costs.owner.set(group.account), True
        try:
            if type(module).forward is not self._function:
                return self._run_changed(module, group, args, kwargs)
            return self.run(module, group, args, kwargs)
        finally:
            costs.owner.reset(token)
            threads.finish()

    def _run_changed(self, module: torch.nn.Module, group: Group, args: Any, kwargs: Any) -> Any:
        """The class has a new ``forward``. A method that was kept, as by a hook, is the old one."""
        if self._state.get("forward") is not self:
            reason = "its class's forward has changed, and a hook still calls the old one"
            ledger.record(group.name, Decision(None, reason))
            return self._function(module, *args, **kwargs)
        if not has_method(module):
            return _from_its_class(module)(*args, **kwargs)
        successor = self._state["forward"] = type(self)(module, group)
        self.retire()
        return successor.run(module, group, args, kwargs)

    @abc.abstractmethod
    def run(self, module: torch.nn.Module, group: Any, args: Any, kwargs: Any) -> Any:
        """What the module's own ``forward`` would return."""


def _from_its_class(module: torch.nn.Module) -> Any:
    forward = inspect.getattr_static(type(module), "forward")
    return forward.__get__(module, type(module)) if hasattr(type(forward), "__get__") else forward


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether the instance overrides its class's ``forward``, as offloading hooks do."""
    forward = module.__dict__.get("forward")
    # A removed hook leaves the class's own method behind, bound.
    return forward is not None and forward != types.MethodType(type(module).forward, module)


def hook_of(module: torch.nn.Module) -> str | None:
    """What would be missed if this module were not called, beside its class's ``forward``."""
    if module_state.has_global_forward_hooks():
        return "a global module hook"
    is_replaced = has_own_forward(module) and not isinstance(vars(module)["forward"], Forward)
    return _hook_of(module) if is_replaced or module_state.has_hooks(module) else None


def _hook_of(module: torch.nn.Module) -> str:
    state = vars(module)
    if names := getattr(state.get("_diffusers_hook"), "hooks", None):
        return f"a hook from diffusers ({', '.join(map(str, names))})"
    return "a hook from accelerate" if "_hf_hook" in state else "a hook or a forward of its own"


def needs_gradients(module: torch.nn.Module, values: Iterable[Any]) -> str | None:
    if torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad
        for value in itertools.chain(values, module.parameters())
    ):
        return "gradients are needed: call it under torch.no_grad()"
    return None


def patched_modules(model: Any) -> list[tuple[torch.nn.Module, Forward]]:
    return [(module, forward) for module in modules_of(model) if (forward := forward_of(module))]


def all_patched() -> list[tuple[torch.nn.Module, Forward]]:
    return [(module, forward) for module in [*_forwards] if (forward := forward_of(module))]


def groups_in(model: Any) -> list[Group]:
    groups = (forward.group for _, forward in patched_modules(model))
    return [
        *dict.fromkeys(
            each for each in groups if each and not each.is_part and type(each) is not Group
        )
    ]
