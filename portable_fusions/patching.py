"""``patch`` and ``unpatch``: find a model's blocks and leaves, and swap their ``forward``."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from typing import TypeVar

import torch

from portable_fusions import replay
from portable_fusions.regions import slots
from portable_fusions.regions.blocks import BlockForward, expect_kernels, repeated_blocks
from portable_fusions.regions.forwards import (
    comes_from,
    forward_of,
    modules_of,
    patched_modules,
)
from portable_fusions.regions.leaves import UNRECOGNISED, LeafForward, Leaves, patch_leaf
from portable_fusions.regions.parts import Blocks

Model = TypeVar("Model")


def patch(model: Model, *, graphs: bool = False) -> Model:
    """Fuse a diffusers or transformers model, or a pipeline, in place, and return it.

    Outputs keep eager's bits. Blocks are traced and kernels verified on the first call. Only this
    instance changes, and :func:`unpatch` restores it. With ``graphs``, a language model's
    decoding steps are captured, checked and replayed.
    """
    if not isinstance(graphs, bool):
        raise TypeError(f"graphs must be True or False, not {graphs!r}")
    modules = modules_of(model)
    blocks = list(repeated_blocks(modules))
    if blocks:
        expect_kernels(blocks[0])
    groups = {_design(block): Blocks(type(block).__name__) for block in blocks}
    for block in blocks:
        slots.install(block, BlockForward, groups[_design(block)])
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
