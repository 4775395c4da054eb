"""``patch`` and ``unpatch``: find a model's blocks and leaves, and swap their ``forward``."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from portable_fusions.models import replay, slots
from portable_fusions.models.blocks import BlockForward, repeated_blocks
from portable_fusions.models.forwards import Forward, comes_from, forward_of
from portable_fusions.models.leaves import UNRECOGNISED, LeafForward, Leaves, patch_leaf
from portable_fusions.models.tracing import Tracer
from portable_fusions.rewrite import lookahead

Model = TypeVar("Model")


def patch(model: Model, *, graphs: bool = False) -> Model:
    """Fuse a diffusers or transformers model, or a pipeline, in place, and return it.

    Outputs keep eager's bits. Blocks are traced and kernels verified on the first call. Only this
    instance changes, and :func:`unpatch` restores it. With ``graphs``, a language model's
    decoding steps are captured, checked and replayed.
    """
    if not isinstance(graphs, bool):
        raise TypeError(f"graphs must be True or False, not {graphs!r}")
    modules = _modules(model)
    blocks = list(repeated_blocks(modules))
    if blocks:
        lookahead.expect_kernels(blocks[0])
    tracers = {_design(block): Tracer(type(block).__name__) for block in blocks}
    for block in blocks:
        slots.install(block, BlockForward, tracers[_design(block)])
    in_blocks = {module for block in blocks for module in block.modules()}
    leaves = list(_patch_leaves([module for module in modules if module not in in_blocks]))
    decoders = [module for module in modules if replay.is_decoder(module)]
    for decoder in decoders:
        if graphs:
            slots.install(decoder, replay.DecoderForward, replay.Decoder(type(decoder).__name__))
        elif isinstance(forward := forward_of(decoder), replay.DecoderForward):
            slots.uninstall(decoder, forward)
    if not blocks and not leaves:
        warnings.warn(
            f"portable_fusions: nothing to patch in {type(model).__name__}, which is left as it "
            "is: it has no diffusers blocks, and no RMSNorm, gated MLP or rotary embedding that "
            "an op computes",
            RuntimeWarning,
            stacklevel=2,
        )
    elif graphs and not decoders:
        warnings.warn(
            f"portable_fusions: {type(model).__name__} is patched without graphs, since it has no "
            "transformers decoder with a cache",
            RuntimeWarning,
            stacklevel=2,
        )
    return model


def unpatch(model: Model) -> Model:
    """Undo :func:`patch`, in place, and return the model. One that is not patched is left alone."""
    for module, forward in patched_modules(model):
        slots.uninstall(module, forward)
    return model


def patched_modules(model: Any) -> list[tuple[torch.nn.Module, Forward]]:
    return [(module, forward) for module in _modules(model) if (forward := forward_of(module))]


def _patch_leaves(modules: list[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """Yields each module that an op computes."""
    groups = {type(module): Leaves(type(module).__name__) for module in modules}
    roles = {child: role for parent in modules for role, child in parent.named_children()}
    for module in modules:
        group, role = groups[type(module)], roles.get(module, "")
        if patch_leaf(module, group, role):
            yield module
        elif forward_of(module) is None and _is_look_alike(module):
            LeafForward(module, group, role, skipped=UNRECOGNISED)  # for the report alone


def _is_look_alike(module: torch.nn.Module) -> bool:
    names = [kind.__name__ for kind in type(module).__mro__]
    return comes_from(module, "transformers.") and any(
        name.endswith(("RMSNorm", "MLP", "Attention")) for name in names
    )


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
