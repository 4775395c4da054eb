"""``patch`` and ``unpatch``: find a model's regions, and swap their ``forward``."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any, TypeVar

from torch.nn import Module

from portable_fusions import backends, replay
from portable_fusions.kernels import launcher
from portable_fusions.regions import finding, slots
from portable_fusions.regions.forwards import (
    Forward,
    Group,
    all_patched,
    forward_of,
    groups_in,
    patched_modules,
)
from portable_fusions.regions.pieces import EagerForward, RegionForward, Regions
from portable_fusions.regions.roots import Root, RootForward
from portable_fusions.runtime import obstacles

Model = TypeVar("Model")

_GROUPS: dict[type[Forward], type[Root]] = {
    RootForward: Root,
    replay.OwnerForward: replay.Owner,
    replay.DecoderForward: replay.Decoder,
}


def patch(model: Model, *, graphs: bool = False, graph_bytes: int = replay.BUDGET) -> Model:
    """Fuse any module, or all the modules of a pipeline, in place, and return it.

    Outputs keep eager's bits. Its code is traced and kernels are verified on the first calls. Only
    this instance changes, and :func:`unpatch` restores it. With ``graphs``, calls whose shapes
    come again are captured, checked and replayed, and hold at most ``graph_bytes`` of memory.
    """
    if not isinstance(graphs, bool):
        raise TypeError(f"graphs must be True or False, not {graphs!r}")
    if type(graph_bytes) is not int or graph_bytes < 0:
        raise ValueError(f"graph_bytes must be a whole number of bytes, not {graph_bytes!r}")
    for root in finding.components_of(model).values():
        _patch_component(root, graphs)
    _replay_by(model, replay.Replays(graph_bytes) if graphs else None)
    if not patched_modules(model):
        message = f"nothing to patch in {type(model).__name__}, which is left as it is"
        warnings.warn(f"portable_fusions: {message}: it has no Python to trace", RuntimeWarning, 2)
    return model


def _replay_by(model: Any, replays: replay.Replays | None) -> None:
    for group in (each for own in groups_in(model) for each in own.with_parts()):
        if isinstance(group, Regions):
            if group.replays:
                group.replays.clear()
            group.replays = replays


def unpatch(model: Model) -> Model:
    """Undo :func:`patch`, in place, and return the model. One that is not patched is left alone.

    Given a module inside a patched model, this leaves just that part to eager.
    """
    for replays in {getattr(group, "replays", None) for group in groups_in(model)}:
        if isinstance(replays, replay.Replays):
            replays.clear()
    for module, forward in patched_modules(model):
        slots.uninstall(module, forward)
    if isinstance(model, Module) and _is_inside_region(model):
        for module in model.modules():
            if finding.has_method(module):
                slots.install(module, EagerForward, Group(type(module).__name__))
    return model


def _is_inside_region(module: Module) -> bool:
    return any(
        isinstance(forward.group, Regions)
        and (
            isinstance(forward, replay.OwnerForward)
            or not getattr(forward.group, "is_owner", False)
        )
        and module in other.modules()
        for other, forward in all_patched()
    )


def _patch_component(root: Module, graphs: bool) -> None:
    structure = finding.Structure(root)
    regions, varying = [*structure.regions()], structure.varying()
    wanted: dict[Module, type[Forward]] = dict.fromkeys(regions, RegionForward)
    if finding.has_code(root):
        wanted[root] = RootForward
    decoders = [each for each in root.modules() if graphs and replay.is_decoder(each)]
    for owner in structure.owners() if graphs else ():
        if not any(owner in each.modules() or each in owner.modules() for each in decoders):
            wanted[owner] = replay.OwnerForward
    wanted |= dict.fromkeys(decoders, replay.DecoderForward)
    for module, forward in patched_modules(root):
        is_part = module not in wanted and forward.group and forward.group.is_part
        if type(forward) is not wanted.get(module) and not is_part:
            slots.uninstall(module, forward)

    groups: dict[Hashable, Regions] = {}
    for module, kind in wanted.items():
        name, key = type(module).__name__, finding.design_of(module)
        group = getattr(forward_of(module), "group", None)
        if kind is RegionForward:
            group = group or groups.get(key) or Regions(name)
            groups.setdefault(key, group)
        else:
            group = group or _GROUPS[kind](name)
            group.is_owner = structure.is_owner(module)
            group.is_inner = group.is_settled = module is not root
            group.members = None
        group.varying = varying
        if slots.install(module, kind, group).skipped and kind is RegionForward:
            group.adopt_children(module)
    if root in regions and finding.has_other_entries(root):
        forward_of(root).group.adopt_children(root)  # type: ignore[union-attr]
    if regions:
        _expect_kernels(root)


def _expect_kernels(root: Module) -> None:
    """Triton's hash is best made before a trace begins."""
    weight = next(root.parameters(), None)
    is_on_gpu = weight is not None and weight.device.type in ("cuda", "xpu")
    if is_on_gpu and not obstacles.present() and not backends.triton_problem():
        launcher.start_hashing()
