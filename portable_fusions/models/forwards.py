"""The object that stands in for a patched module's ``forward``, and when it must stand aside."""

from __future__ import annotations

import abc
import copy
import inspect
import types
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from portable_fusions import compat, ledger
from portable_fusions.rewrite import Outcome

Part = TypeVar("Part", bound="Group")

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
        self.is_part = False
        self.parts: dict[Hashable, Any] = {}
        self.ledger: ledger.Ledger = Counter()
        self.outcome: Outcome | None = None  # of the latest trace

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        twin = type(self)(self.name)
        twin.is_part, twin.parts = self.is_part, copy.deepcopy(self.parts, memo)
        return twin

    def part(self, key: Hashable, kind: type[Part], name: str) -> Part:
        part: Part = self.parts.get(key) or self.parts.setdefault(key, kind(name))
        part.is_part = True
        return part

    def with_parts(self) -> Iterator[Group]:
        yield self
        for part in list(self.parts.values()):
            yield from part.with_parts()


class Forward(abc.ABC):
    """Stands in a module's ``__dict__`` as ``forward``. Without a group it only passes calls on.

    ``skipped`` is why it was not put there, and ``role`` is the module's name in its parent.
    """

    # No __dict__, which functools.wraps would copy into a hook library's wrapper.
    __slots__ = ("__weakref__", "_class_namespace", "_module", "group", "role", "skipped")

    def __init__(
        self, module: torch.nn.Module, group: Group | None, role: str, skipped: str | None = None
    ) -> None:
        self._module = weakref.ref(module)  # so that `del model` frees its memory at once
        # Newer versions of Dynamo cannot look a method up on a class marked allow_in_graph.
        self._class_namespace = next(vars(k) for k in type(module).__mro__ if "forward" in vars(k))
        self.group, self.role = group, role
        self.skipped = skipped
        _forwards[module] = (lambda: self) if skipped else weakref.ref(self)

    @property
    def __signature__(self) -> inspect.Signature:
        module: Any = self._module()
        return inspect.signature(types.MethodType(type(module).forward, module))

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        module, group = copy.deepcopy((self._module(), self.group), memo)
        return type(self)(module, group, self.role)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the class's own method: a saved model is unpatched, and loads without us."""
        return getattr, (self._module(), "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("the module that this forward belongs to no longer exists")
        if torch.compiler.is_dynamo_compiling():
            return self._class_namespace["forward"](module, *args, **kwargs)
        group = self.group
        if group is None:
            return type(module).forward(module, *args, **kwargs)
        token = ledger.owner.set(group.ledger)
        try:
            return self.run(module, group, args, kwargs)
        finally:
            ledger.owner.reset(token)

    @abc.abstractmethod
    def run(self, module: torch.nn.Module, group: Any, args: Any, kwargs: Any) -> Any:
        """What the module's own ``forward`` would return."""


def comes_from(module: torch.nn.Module, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(module).__mro__)


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether the instance overrides its class's ``forward``, as offloading hooks do."""
    forward = module.__dict__.get("forward")
    # A removed hook leaves the class's own method behind, bound.
    return forward is not None and forward != types.MethodType(type(module).forward, module)


def hooks_in(modules: list[torch.nn.Module]) -> str | None:
    """What would be missed if these modules were not called."""
    if compat.has_global_forward_hooks():
        return "a global module hook is registered"
    for module in modules:
        if compat.has_hooks(module) or has_own_forward(module):
            return f"a {type(module).__name__} inside it has {_hook_of(module)}"
    return None


def _hook_of(module: torch.nn.Module) -> str:
    state = vars(module)
    if names := getattr(state.get("_diffusers_hook"), "hooks", None):
        return f"a hook from diffusers ({', '.join(map(str, names))})"
    return "a hook from accelerate" if "_hf_hook" in state else "a hook or a forward of its own"


def needs_gradients(module: torch.nn.Module, values: Iterable[Any]) -> str | None:
    if torch.is_grad_enabled() and any(
        isinstance(value, torch.Tensor) and value.requires_grad
        for value in (*values, *module.parameters())
    ):
        return "gradients are needed: call it under torch.no_grad()"
    return None
