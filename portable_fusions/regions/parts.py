"""What is still fused in a block that cannot be traced whole, as with hooks inside it.

Its attention modules and norms are traced alone, and its leaves are patched as a language model's
are. They are restored once the block can be traced again.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from portable_fusions.capture.tracing import Tracer
from portable_fusions.compat import locks, module_state
from portable_fusions.regions import slots
from portable_fusions.regions.forwards import Forward, Group, forward_of
from portable_fusions.regions.leaves import Leaves, patch_leaf
from portable_fusions.runtime.ledger import Outcome

_TRACED = ("Attention", "RMSNorm")  # which make enough calls to pay for Dynamo's guards
_lock = locks.new()


class Blocks(Group):
    """One model's blocks of one class and design. They share their traces."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tracer = Tracer(name, is_block=True)
        self.in_parts: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def summary(self) -> Outcome | None:
        return self.tracer.outcome()


def patch(block: torch.nn.Module, blocks: Blocks, traced: type[Forward]) -> None:
    if block not in blocks.in_parts:
        with _lock:
            if block not in blocks.in_parts:
                _patch_children(block, blocks, traced)
                blocks.in_parts.add(block)


def _patch_children(parent: torch.nn.Module, blocks: Blocks, traced: type[Forward]) -> None:
    for role, module in parent.named_children():
        kind: Any = type(module)
        forward = forward_of(module)
        if forward is not None and forward.group is not None:
            continue
        is_leaf = patch_leaf(module, blocks.part(kind, Leaves, kind.__name__), role)
        is_long = kind.__name__.endswith(_TRACED) and kind.forward is not torch.nn.RMSNorm.forward
        if is_long and not is_leaf:
            group = blocks.part((kind, role, *module_state.children(module)), Blocks, kind.__name__)
            if not slots.install(module, traced, group).skipped:
                continue  # it turns to its own parts if it has to
        _patch_children(module, blocks, traced)


def has_only_our_forward(module: torch.nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, Forward) and _is_part(forward) and not module_state.has_hooks(module)


def unpatch(block: torch.nn.Module) -> None:
    with _lock:
        for module in block.modules():
            forward = forward_of(module)
            if forward is not None and isinstance(forward.group, Blocks):
                forward.group.in_parts.discard(module)
            if forward is not None and module is not block and _is_part(forward):
                slots.uninstall(module, forward)


def _is_part(forward: Forward) -> bool:
    return forward.group is not None and forward.group.is_part
