"""A diffusion model's blocks: the compiled graph where that is safe, else the original code."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from portable_fusions import backends, device
from portable_fusions.compat import module_state
from portable_fusions.kernels import launcher
from portable_fusions.regions import parts
from portable_fusions.regions.forwards import Forward, comes_from, hooks_in, needs_gradients
from portable_fusions.regions.parts import Blocks
from portable_fusions.runtime import obstacles
from portable_fusions.verify import stock


def _block_names(model: torch.nn.Module) -> Iterable[str]:
    if names := getattr(model, "_repeated_blocks", None):
        return names  # type: ignore[no-any-return]
    # Some of diffusers' transformers, SD3 among them, name their blocks only for device maps.
    if comes_from(model, "diffusers.models.transformers."):
        return [n for n in getattr(model, "_no_split_modules", None) or () if n.endswith("Block")]
    return ()


def repeated_blocks(modules: Iterable[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """The blocks that any of these modules names as its own."""
    for owner in modules:
        if names := set(_block_names(owner)):
            for module in owner.modules():
                if any(kind.__name__ in names for kind in type(module).__mro__):
                    yield module


def expect_kernels(block: torch.nn.Module) -> None:
    """For a block that has just been patched. Triton's hash is best made before a trace begins."""
    weight = next(block.parameters(), None)
    is_on_gpu = weight is not None and weight.device.type in ("cuda", "xpu")
    if is_on_gpu and not obstacles.present() and not backends.triton_problem():
        launcher.start_hashing()


class BlockForward(Forward):
    __slots__ = ()

    def run(self, module: torch.nn.Module, group: Blocks, args: Any, kwargs: Any) -> Any:
        call = type(module).forward, (module, *args), kwargs  # looked up outside the trace
        values, tracer = (*args, *kwargs.values()), group.tracer
        for first in values:
            if isinstance(first, torch.Tensor):
                break
        else:
            return tracer.fall_back("it was given no tensor", *call)
        if reason := obstacles.present() or backends.refusal(device.of(first.device)):
            return tracer.fall_back(reason, *call)
        forwards, suspects = module_state.survey(module)
        context = (_attention_backend(), stock.eager().replaced, *forwards)
        if reason := needs_gradients(module, values) or _in_parts(module, group, context, suspects):
            return tracer.fall_back(reason, *call)
        return tracer.run(context, *call)


def _in_parts(
    block: torch.nn.Module, group: Blocks, context: Hashable, suspects: list[torch.nn.Module]
) -> str | None:
    """Why the block cannot be traced whole. For as long as that holds, its parts are fused."""
    others = suspects and [each for each in suspects if not parts.has_only_our_forward(each)]
    untraceable = group.tracer.untraceable
    if reason := hooks_in(others) or (untraceable and untraceable.get(context)):
        parts.patch(block, group, BlockForward)
        return f"{reason}, so only the modules inside it are fused, one by one"
    if len(others) < len(suspects):
        parts.unpatch(block)
    return None


def _attention_backend() -> Hashable:
    """What ``diffusers.attention_backend`` has set."""
    attention = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(attention, "_AttentionBackendRegistry", None)
    return getattr(registry, "_active_backend", None)
