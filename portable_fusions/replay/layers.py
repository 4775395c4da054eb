"""A decoder's layers as its captures know them: what is watched, and what rules a capture out."""

from __future__ import annotations

from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.capture.watching import Watch, is_code
from portable_fusions.compat import module_state, namespaces
from portable_fusions.regions.forwards import Forward, has_own_forward
from portable_fusions.replay.code import Code
from portable_fusions.replay.inputs import layouts
from portable_fusions.runtime import obstacles
from portable_fusions.spec import PLAIN

_IDLE_HOOKS = "transformers.utils.output_capturing"  # unless outputs are asked for
_address = torch.Tensor.data_ptr


def name_of_layers(decoder: torch.nn.Module) -> str | None:
    """That of its largest list of modules."""
    sizes = {
        name: len([*child.modules()])
        for name, child in module_state.children(decoder).items()
        if isinstance(child, torch.nn.ModuleList)
    }
    return max(sizes, key=sizes.__getitem__, default=None)


class Layers:
    """As they are now. ``refusal`` is why they cannot be captured like this."""

    def __init__(self, decoder: Any) -> None:
        self.name = str(name_of_layers(decoder))
        self._root, self._era = getattr(decoder, self.name, torch.nn.ModuleList()), obstacles.era
        self.modules: list[torch.nn.Module] = list(self._root)
        modules = list(self._root.modules())
        reach = Code(map(type, modules))
        reach.stranger_in_calls(())
        modules += reach.modules  # such as a function that the `kernels` package has wrapped
        self.watch = Code(map(type, modules))
        contents = self.watch.contents(modules)
        configs = [x for key, x in contents if key == "config" and hasattr(x, "__dict__")]
        self._settings = Watch()
        contents += self._settings.contents(
            [*{id(x): x for x in (decoder.config, *configs)}.values()]
        )
        tensors = [value for _, value in contents if isinstance(value, torch.Tensor)]
        self.devices = {tensor.device for tensor in tensors}
        objection = _objection(modules, {*self._root.modules()}, tensors)
        self.refusal = objection or self._stranger(type(decoder), contents)
        self._weights = None if self.refusal else _Weights(tensors)

    def _stranger(self, kind: type, contents: list[tuple[Any, Any]]) -> str | None:
        # Such as an activation. Hooks are looked at apart.
        held = [x for key, x in contents if is_code(x) and type(key) is str and key != "forward"]
        own = self.watch.members(kind, "forward")[0]
        name = self.watch.stranger_in_calls(held) or self.watch.stranger_in(own, kind)
        return name and f"the code of {name} is not torch's, transformers' or peft's"

    def holds(self, decoder: Any) -> bool:
        """But for their configuration."""
        is_same = getattr(decoder, self.name, None) is self._root and obstacles.era is self._era
        return is_same and self.watch.holds() and (self._weights is None or self._weights.hold())

    def is_configured_alike(self) -> bool:
        return self._settings.holds()


class _Weights:
    """Where tensors lie and how. Their values are read by each replay."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._addresses = tensors, [*map(_address, tensors)]
        self._layouts = layouts(tensors)
        self._are_alike = compat.likeness(*tensors)

    def hold(self) -> bool:
        tensors = self._tensors
        if [*map(_address, tensors)] != self._addresses:
            return False
        if not self._are_alike(*tensors):  # which is quick, but minds inference mode too
            if layouts(tensors) != self._layouts:
                return False
            self._are_alike = compat.likeness(*tensors)
        return True


def is_hooked(module: torch.nn.Module) -> bool:
    is_replaced = has_own_forward(module) and not isinstance(module.forward, Forward)
    hooks = module_state.forward_hooks(module)
    return is_replaced or any(namespaces.module_of(hook) != _IDLE_HOOKS for hook in hooks)


def _objection(modules: list[Any], own: set[Any], tensors: list[torch.Tensor]) -> str | None:
    for module in modules:
        name = type(module).__name__
        if is_hooked(module):
            return f"a {name} in its layers has a hook or a forward of its own"
        if module.training and module in own:
            return "it is in training mode: call eval()"
    if any(type(t) not in PLAIN or t.layout != torch.strided for t in tensors):
        return "a weight is quantized, sharded or sparse"
    if len({tensor.device for tensor in tensors}) != 1:
        return "its layers are not on one device"
    return None
