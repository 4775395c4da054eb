"""What an ``nn.Module`` keeps in its ``__dict__``: hooks and children."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

_module_globals = vars(torch.nn.modules.module)
LOOK_UP = torch.nn.Module.__getattr__
TABLES = "_parameters", "_buffers", "_modules"  # in which that looks, in turn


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


def has_global_backward_hooks() -> bool:
    names = "_global_backward_hooks", "_global_backward_pre_hooks"
    return any(_module_globals.get(each, True) for each in names)


def children(module: torch.nn.Module) -> Mapping[str, Any]:
    """The modules directly below this one, by name. An attribute is much slower to read."""
    return module.__dict__.get("_modules") or dict(module.named_children())
