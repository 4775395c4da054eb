"""What an ``nn.Module`` keeps in its ``__dict__``: hooks, parameters and children."""

from __future__ import annotations

import types
from collections.abc import Mapping
from typing import Any

import torch

_module_globals = vars(torch.nn.modules.module)
_UNKNOWN: dict[str, Any] = {}
_entry = dict.get  # quicker than the method of a subclass


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether it has a hook or is compiled. If torch no longer says, assume a hook."""
    state = module.__dict__
    hooks = state.get("_forward_hooks", True) or state.get("_forward_pre_hooks", True)
    return bool(hooks or state.get("_compiled_call_impl"))


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """What runs around or in place of its ``forward``. If torch no longer says, an unknown hook."""
    state, unknown = module.__dict__, {0: object()}
    tables = state.get("_forward_hooks", unknown), state.get("_forward_pre_hooks", unknown)
    compiled = state.get("_compiled_call_impl")
    return [hook for table in tables for hook in table.values()] + [compiled] * bool(compiled)


def bears_on_inference(key: str) -> bool:
    """False for the attributes in which a module keeps its hooks for gradients and for saving."""
    return not ("state_dict" in key or "backward" in key or key.endswith(_IDLE_ENDINGS))


_IDLE_ENDINGS = "_with_kwargs", "_always_called", "_non_persistent_buffers_set"


def has_global_forward_hooks() -> bool:
    """Whether calling any module runs a hook. If torch no longer says, assume that it does."""
    return bool(
        _module_globals.get("_global_forward_hooks", True)
        or _module_globals.get("_global_forward_pre_hooks", True)
    )


def children(module: torch.nn.Module) -> Mapping[str, Any]:
    """The modules directly below this one, by name. An attribute is much slower to read."""
    return module.__dict__.get("_modules") or dict(module.named_children())


def parameters(module: torch.nn.Module) -> Mapping[str, Any]:
    """Its own parameters by name, likewise."""
    return module.__dict__.get("_parameters") or dict(module.named_parameters(recurse=False))


def registered(module: torch.nn.Module, name: str) -> Any:
    """A quicker ``getattr``, for a parameter or a child that the class does not hide."""
    state = module.__dict__
    if _entry(state, name, _UNKNOWN) is _UNKNOWN:
        for table in "_parameters", "_modules":
            found = _entry(state, table, _UNKNOWN).get(name, _UNKNOWN)
            if found is not _UNKNOWN:
                return found
    return getattr(module, name)


def sole_weight(linear: torch.nn.Module) -> Any:
    """Its weight, or None if it has a bias, a hook or a ``forward`` of its own."""
    state = linear.__dict__
    try:
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            return None
        if state["_backward_hooks"] or state["_backward_pre_hooks"] or "weight" in state:
            return None
        weight, bias = state["_parameters"]["weight"], state["_parameters"]["bias"]
    except KeyError:
        return None
    if "forward" in state and state["forward"] != types.MethodType(type(linear).forward, linear):
        return None
    return (
        None if bias is not None or "bias" in state or state.get("_compiled_call_impl") else weight
    )


def survey(root: torch.nn.Module) -> tuple[list[Any], list[torch.nn.Module]]:
    """Each class's ``forward`` from this module down, and those below it that may run more.

    It runs before every block, so it is one pass that builds no names.
    """
    forwards, suspects, found = [], [], [root]
    try:
        for module in found:
            if module is not None:
                state = module.__dict__
                forwards.append(type(module).forward)
                found += state["_modules"].values()
                is_hooked = state["_forward_hooks"] or state["_forward_pre_hooks"]
                is_replaced = "forward" in state or "_compiled_call_impl" in state
                if (is_hooked or is_replaced) and module is not root:
                    suspects.append(module)
    except KeyError:
        found = list(root.modules())
        return [type(module).forward for module in found], found[1:]
    return forwards, suspects
