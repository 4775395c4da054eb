"""Notices any change to a decoder's layers, since a replay runs none of their code."""

from __future__ import annotations

import collections
import copy
import operator
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.capture import watching
from portable_fusions.compat import module_state, namespaces
from portable_fusions.regions.forwards import Forward, forward_of, has_own_forward
from portable_fusions.replay.code import Code
from portable_fusions.replay.steps import layouts
from portable_fusions.runtime import obstacles
from portable_fusions.spec import PLAIN

_IDLE_HOOKS = "transformers.utils.output_capturing"  # unless outputs are asked for
_address = torch.Tensor.data_ptr


class Snapshot:
    """A record of the layers as they are. ``refusal`` is why they cannot be captured like this."""

    def __init__(self, decoder: Any) -> None:
        self.layers: list[torch.nn.Module] = list(decoder.layers)
        self._root, self._era = decoder.layers, obstacles.era
        modules = list(self._root.modules())
        self._modules, self._kinds = modules, [*map(type, modules)]
        self.code, self._state = Code(self._kinds), _State([decoder.config, *modules])
        # What a leaf was recognised by reaches further, and is alike for those of one class.
        leaves = {type(m): (m, getattr(forward_of(m), "leaf", None)) for m in modules}
        self._assumptions = [(m, leaf.holds) for m, leaf in leaves.values() if leaf]
        tensors = self._state.tensors()
        self.devices = {tensor.device for tensor in tensors}
        self.refusal = _objection(modules, tensors) or self._stranger(decoder)
        self._weights = None if self.refusal else _Weights(tensors)

    def _stranger(self, decoder: Any) -> str | None:
        own = self.code.members(type(decoder), "forward")[0]
        name = self.code.stranger_in_calls(self._state.callables)
        name = name or self.code.stranger_in(own, type(decoder))
        return name and f"the code of {name} is not torch's, transformers' or peft's"

    def holds(self, decoder: Any) -> bool:
        is_same = decoder.layers is self._root and obstacles.era is self._era
        if not (is_same and self._state.holds() and self._code_holds()):
            return False
        return self._weights is None or self._weights.hold(self._state.tensors())

    def _code_holds(self) -> bool:
        return (
            [*map(type, self._modules)] == self._kinds
            and self.code.holds()
            and all(holds(module) for module, holds in self._assumptions)
        )


class _State:
    """Some objects' attributes, and the contents of every container among them."""

    def __init__(self, owners: list[Any]) -> None:
        found: dict[int, Any] = {}
        self._holders: list[Any] = []  # the container of each tensor, and its key there
        self._keys: list[Any] = []
        self._owners, self._namespaces = owners, [*map(vars, owners)]
        self.callables: list[Any] = []
        for namespace in self._namespaces:
            self._note(namespace, found)
        self._empty = [each for each in found.values() if not each]  # most, and quick to check
        full = [each for each in found.values() if each]
        self._dicts = [each for each in full if _has_version(each)]
        self._versions = [*map(namespaces.version_of, self._dicts)]
        self._writes: object = None  # when those were last found to be the present ones
        self._dict_copies = [*map(dict, self._dicts)]
        self._others = [each for each in full if not _has_version(each)]
        self._other_copies = [*map(copy.copy, self._others)]
        pairs = zip(self._others, self._other_copies, strict=True)
        self._numeric = [pair for pair in pairs if _has_numbers(pair[0])]

    def _note(self, container: Any, found: dict[int, Any]) -> None:
        if id(container) in found:
            return
        found[id(container)] = container
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in items:
            if isinstance(value, torch.Tensor) and not isinstance(container, set):
                self._holders.append(container)
                self._keys.append(key)
            elif key == "config" and hasattr(value, "__dict__"):
                self._note(vars(value), found)
            elif isinstance(value, dict | list | set) and module_state.bears_on_inference(str(key)):
                self._note(value, found)
            elif watching.is_code(value) and type(key) is str and key != "forward":
                self.callables.append(value)  # such as an activation; hooks are looked at apart

    def tensors(self) -> list[Any]:
        return [*map(operator.getitem, self._holders, self._keys)]

    def holds(self) -> bool:
        try:
            return (
                all(map(operator.is_, map(vars, self._owners), self._namespaces))
                and not any(self._empty)
                and self._others == self._other_copies
                and all(_are_alike(*pair) for pair in self._numeric)
                and self._dicts_hold()
            )
        except (RuntimeError, TypeError, ValueError):  # two different tensors were compared
            return False

    def _dicts_hold(self) -> bool:
        """Only those that were written to are compared: a write may have changed nothing."""
        writes = namespaces.writes()
        if writes == self._writes:
            return True
        versions = [*map(namespaces.version_of, self._dicts)]
        if versions == self._versions:
            self._writes = writes
            return True
        for place, (version, known) in enumerate(zip(versions, self._versions, strict=True)):
            if version != known:
                now, before = self._dicts[place], self._dict_copies[place]
                if not _are_alike(now, before):
                    return False
                # An equal container in place of a watched one can change with no write to this.
                if all(now[key] is value for key, value in before.items()):
                    self._versions[place] = version
        return True


def _has_version(container: Any) -> bool:
    """One that does not miss a change of order."""
    return isinstance(container, dict) and not isinstance(container, collections.OrderedDict)


def _has_numbers(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    return any(isinstance(each, int | float) for each in items)


def _are_alike(a: Any, b: Any) -> bool:
    """Like ``==``, but that takes -0.0 for 0.0, and 1 for 1.0."""
    if a is b:
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return _are_alike([*a.items()], [*b.items()])
    if type(a) is not type(b) or isinstance(a, torch.Tensor):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_alike, a, b))
    return repr(a) == repr(b) if isinstance(a, float) else bool(a == b)


class _Weights:
    """Where tensors lie and how. Their values are read by each replay."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._addresses = [*map(_address, tensors)]
        self._layouts = layouts(tensors)
        self._are_alike = compat.likeness(*tensors)

    def hold(self, tensors: list[torch.Tensor]) -> bool:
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


def _objection(modules: list[torch.nn.Module], tensors: list[torch.Tensor]) -> str | None:
    for module in modules:
        name = type(module).__name__
        if is_hooked(module):
            return f"a {name} in its layers has a hook or a forward of its own"
        if "Expert" in name or "Moe" in name or "MoE" in name:
            return f"what a {name} runs depends on the data"
        if module.training:
            return "it is in training mode: call eval()"
    if any(type(t) not in PLAIN or t.layout != torch.strided for t in tensors):
        return "a weight is quantized, sharded or sparse"
    if len({tensor.device for tensor in tensors}) != 1:
        return "its layers are not on one device"
    return None
