"""``patch`` and ``unpatch``: find a model's repeated blocks and swap their ``forward``."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from portable_fusions.models.blocks import BlockForward, forwards
from portable_fusions.models.running import has_own_forward
from portable_fusions.models.tracing import Tracer

Model = TypeVar("Model")


def patch(model: Model) -> Model:
    """Fuse a module's or a diffusers pipeline's transformer blocks, in place, and return it.

    Outputs keep eager's bits. Blocks are traced and kernels verified on the first call. Only this
    instance changes, and :func:`unpatch` restores it.
    """
    blocks = list(repeated_blocks(model))
    if not blocks:
        warnings.warn(
            f"portable_fusions: nothing to patch in {type(model).__name__}, which is left as it "
            "is: only diffusers transformers are supported",
            RuntimeWarning,
            stacklevel=2,
        )
    tracers = {_design(block): Tracer(type(block).__name__) for block in blocks}
    for block in blocks:
        forward = forwards.get(block) or BlockForward(block, None)
        forward.tracer = forward.tracer or tracers[_design(block)]
        if not has_own_forward(block):
            block.forward = forward
            forward.installed = True
    return model


def unpatch(model: Model) -> Model:
    """Undo :func:`patch`, in place, and return the model. One that is not patched is left alone."""
    for block, forward in patched_blocks(model):
        forward.tracer = None  # if a hook has wrapped it, it stays there and passes calls on
        if block.__dict__.get("forward") is forward:
            del block.forward, forwards[block]
    return model


def patched_blocks(model: Any) -> list[tuple[torch.nn.Module, BlockForward]]:
    return [(module, forwards[module]) for module in _modules(model) if module in forwards]


def _design(block: torch.nn.Module) -> Hashable:
    """Blocks of one class can differ in their parts, as SD3.5's do, and so in their graphs."""
    return type(block), *[name for name, _ in block.named_children()]


def _modules(model: Any) -> list[torch.nn.Module]:
    if isinstance(model, torch.nn.Module):
        return list(model.modules())
    components = getattr(model, "components", None)
    if not isinstance(components, Mapping):
        raise TypeError(
            f"expected a torch.nn.Module or a diffusers pipeline, not {type(model).__name__}"
        )
    roots = (part for part in components.values() if isinstance(part, torch.nn.Module))
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _block_names(model: torch.nn.Module) -> Iterable[str]:
    if names := getattr(model, "_repeated_blocks", None):
        return names  # type: ignore[no-any-return]
    # Some of diffusers' transformers, SD3 among them, name their blocks only for device maps.
    homes = (kind.__module__ for kind in type(model).__mro__)
    if any(home.startswith("diffusers.models.transformers.") for home in homes):
        return [n for n in getattr(model, "_no_split_modules", None) or () if n.endswith("Block")]
    return ()


def repeated_blocks(model: Any) -> Iterator[torch.nn.Module]:
    for owner in _modules(model):
        if names := set(_block_names(owner)):
            for module in owner.modules():
                if any(kind.__name__ in names for kind in type(module).__mro__):
                    yield module
