"""Puts a stand-in where a module's own ``forward`` is called from, and takes it out again.

A hook of accelerate or diffusers replaces ``forward`` and keeps the one that it calls. The stand-in
goes there, beneath the hook.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from portable_fusions.regions.forwards import Forward, Group, forget, forward_of

Kind = TypeVar("Kind", bound=Forward)


class _Attributes(dict[str, Any]):
    """A patched module's ``__dict__``. Lookups find the stand-in, but a copy does not get it.

    A shallow copy of the module, as ``nn.DataParallel`` makes, would otherwise run the original.
    """

    __slots__ = ("source",)
    source: Forward | None  # the stand-in that was left out of this copy

    def _shown(self) -> dict[str, Any]:
        shown = dict(super().items())
        if isinstance(shown.get("forward"), Forward):
            del shown["forward"]
        return shown

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown())

    def keys(self) -> Any:
        return self._shown().keys()

    def values(self) -> Any:
        return self._shown().values()

    def items(self) -> Any:
        return self._shown().items()

    def copy(self) -> _Attributes:
        twin = _Attributes(self._shown())
        twin.source = self.get("forward")
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """As a part of a deep copy of the module, this patches that copy."""
        source = self.get("forward") or getattr(self, "source", None)
        if isinstance(source, Forward) and source.group and id(source.__self__) in memo:  # type: ignore[attr-defined]
            twin = memo[id(source.__self__)]  # type: ignore[attr-defined]
            install(twin, type(source), copy.deepcopy(source.group, memo))
        return copy.deepcopy(self._shown(), memo)


def _slots(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    state = vars(module)
    yield state, "forward"
    if "_hf_hook" in state:
        yield state, "_old_forward"
    for reference in getattr(state.get("_diffusers_hook"), "_fn_refs", ()):
        yield vars(reference), "forward"
        yield vars(reference), "original_forward"


def install(module: torch.nn.Module, kind: type[Kind], group: Group) -> Kind:
    own, forward = types.MethodType(type(module).forward, module), forward_of(module)
    is_bare = vars(module).get("forward") is None
    if is_bare and type(vars(module)) is dict:
        module.__dict__ = _Attributes(vars(module))
    free = [(place, key) for place, key in _slots(module) if place.get(key) == own]
    if is_bare:
        free = [(vars(module), "forward")]
    if free:
        forward = kind(module, group)
        for place, key in free:
            place[key] = forward
    elif not isinstance(forward, kind):
        forward = kind(module, group, skipped="a hook had already replaced their forward")
    forward.group = forward.group or group
    forward.group.instances.add(module)
    return forward


def uninstall(module: torch.nn.Module, forward: Forward) -> None:
    taken = [(place, key) for place, key in _slots(module) if place.get(key) is forward]
    for place, key in taken:
        if place is vars(module) and key == "forward":
            del place[key]
        else:
            place[key] = types.MethodType(type(module).forward, module)
    forward.retire()  # under an unknown hook it stays, and passes calls on
    if taken and type(vars(module)) is _Attributes:
        module.__dict__ = dict(vars(module))
    if taken or forward.skipped:
        forget(module)
