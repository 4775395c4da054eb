"""Puts a stand-in where a module's own ``forward`` is called from, and takes it out again.

A hook of accelerate or diffusers replaces ``forward`` and keeps the one that it calls. The stand-in
goes there, beneath the hook.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from portable_fusions.models.forwards import Forward, Group, forget, forward_of

Kind = TypeVar("Kind", bound=Forward)


def _slots(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    state = vars(module)
    yield state, "forward"
    if "_hf_hook" in state:
        yield state, "_old_forward"
    for reference in getattr(state.get("_diffusers_hook"), "_fn_refs", ()):
        yield vars(reference), "forward"
        yield vars(reference), "original_forward"


def install(module: torch.nn.Module, kind: type[Kind], group: Group, role: str = "") -> Kind:
    own, forward = types.MethodType(type(module).forward, module), forward_of(module)
    free = [(place, key) for place, key in _slots(module) if place.get(key) == own]
    if vars(module).get("forward") is None:
        free = [(vars(module), "forward")]
    if free:
        forward = kind(module, group, role)
        for place, key in free:
            place[key] = forward
    elif not isinstance(forward, kind):
        forward = kind(module, group, role, skipped="a hook had already replaced their forward")
    forward.group = forward.group or group
    return forward


def uninstall(module: torch.nn.Module, forward: Forward) -> None:
    forward.group = None  # under an unknown hook it stays, and passes calls on
    taken = [(place, key) for place, key in _slots(module) if place.get(key) is forward]
    for place, key in taken:
        if place is vars(module) and key == "forward":
            del place[key]
        else:
            place[key] = types.MethodType(type(module).forward, module)
    if taken or forward.skipped:
        forget(module)
