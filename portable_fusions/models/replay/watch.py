"""Notices any change to a decoder's layers, since a replay runs none of their code."""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Iterable
from typing import Any

import torch

from portable_fusions import compat, dispatch
from portable_fusions.models.forwards import Forward, forward_of, has_own_forward
from portable_fusions.models.replay.steps import layouts
from portable_fusions.models.stand_ins import global_names
from portable_fusions.spec import PLAIN

# Code from elsewhere could have effects, or read state, that nothing here can see.
_KNOWN = ("torch.nn.", "transformers.", "peft.")
_IDLE_HOOKS = "transformers.utils.output_capturing"  # unless outputs are asked for
_address = torch.Tensor.data_ptr


class Watch:
    """A record of the layers as they are. ``refusal`` is why they cannot be captured like this."""

    def __init__(self, decoder: Any) -> None:
        self.layers: list[torch.nn.Module] = list(decoder.layers)
        self._root, self._era = decoder.layers, dispatch.era
        modules = list(self._root.modules())
        self._code, self._state = _Code(modules), _State([decoder.config, *modules])
        tensors = self._state.tensors()
        self.devices = {tensor.device for tensor in tensors}
        self.refusal = _objection(modules, tensors)
        self._weights = None if self.refusal else _Weights(tensors)

    def holds(self, decoder: Any) -> bool:
        is_same = decoder.layers is self._root and dispatch.era is self._era
        if not (is_same and self._state.holds() and self._code.holds()):
            return False
        return self._weights is None or self._weights.hold(self._state.tensors())


class _State:
    """Some objects' attributes, and the contents of every container among them."""

    def __init__(self, owners: list[Any]) -> None:
        found: dict[int, Any] = {}
        self._holders: list[Any] = []  # the container of each tensor, and its key there
        self._keys: list[Any] = []
        for owner in owners:
            self._note(vars(owner), found)
        self._empty = [each for each in found.values() if not each]  # most, and quick to check
        full = [each for each in found.values() if each]
        dicts = [each for each in full if type(each) is dict] if compat.has_dict_versions() else []
        self._dicts, self._versions = dicts, compat.dict_versions(dicts)
        self._dict_copies = [*map(dict.copy, dicts)]
        self._others = [each for each in full if not dicts or type(each) is not dict]
        self._other_copies = [*map(copy.copy, self._others)]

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
            elif isinstance(value, dict | list | set) and compat.bears_on_inference(str(key)):
                self._note(value, found)

    def tensors(self) -> list[Any]:
        return [*map(operator.getitem, self._holders, self._keys)]

    def holds(self) -> bool:
        try:
            is_same = not any(self._empty) and self._others == self._other_copies
            return is_same and self._dicts_hold()
        except (RuntimeError, TypeError, ValueError):  # two different tensors were compared
            return False

    def _dicts_hold(self) -> bool:
        """Only those that were written to are compared: a write may have changed nothing."""
        versions = compat.dict_versions(self._dicts)
        if versions == self._versions:
            return True
        for place, (version, known) in enumerate(zip(versions, self._versions, strict=True)):
            if version != known:
                now, before = self._dicts[place], self._dict_copies[place]
                if now != before:
                    return False
                # An equal container in place of a watched one can change with no write to this.
                if all(now[key] is value for key, value in before.items()):
                    self._versions[place] = version
        return True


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


class _Code:
    """The modules' classes, and the functions that their ``forward`` can reach by name."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._modules = modules
        self._kinds: list[Any] = [*map(type, modules)]
        self._forwards = {kind: kind.forward for kind in self._kinds}
        self._functions: set[Any] = set()
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        for forward in self._forwards.values():
            self._note_function(inspect.unwrap(forward))
        # What a leaf was recognised by reaches further, and is alike for those of one class.
        leaves = {type(m): (m, getattr(forward_of(m), "leaf", None)) for m in modules}
        self._assumptions = [(m, leaf.assumptions) for m, leaf in leaves.values() if leaf]

    def _note_function(self, function: Any) -> None:
        if inspect.isfunction(function) and function not in self._functions:
            self._functions.add(function)
            code = function.__code__
            self._note_names(function.__globals__, global_names(code), code.co_names, set())

    def _note_names(
        self, namespace: dict[str, Any], names: Iterable[str], attributes: Any, seen: set[Any]
    ) -> None:
        """And what the code may reach through a module, such as ``F.linear``."""
        for name in [name for name in names if name in namespace]:
            value = namespace[name]
            self._names[id(namespace), name] = namespace, name, value
            if inspect.ismodule(value) and value not in seen:
                seen.add(value)
                self._note_names(vars(value), attributes, attributes, seen)
            elif inspect.isfunction(value) and value.__globals__ is namespace:
                self._note_function(inspect.unwrap(value))

    def holds(self) -> bool:
        return (
            [*map(type, self._modules)] == self._kinds
            and all(kind.forward is forward for kind, forward in self._forwards.items())
            and all(space.get(name) is value for space, name, value in self._names.values())
            and all(assumptions.hold(module) for module, assumptions in self._assumptions)
        )


def _objection(modules: list[torch.nn.Module], tensors: list[torch.Tensor]) -> str | None:
    for module in modules:
        name, hooks = type(module).__name__, compat.forward_hooks(module)
        is_replaced = has_own_forward(module) and not isinstance(module.forward, Forward)
        if is_replaced or any(getattr(h, "__module__", None) != _IDLE_HOOKS for h in hooks):
            return f"a {name} in its layers has a hook or a forward of its own"
        if not str(getattr(type(module).forward, "__module__", "")).startswith(_KNOWN):
            return f"the code of {name} is not torch's, transformers' or peft's"
        if "Expert" in name or "Moe" in name or "MoE" in name:
            return f"what a {name} runs depends on the data"
        if module.training:
            return "it is in training mode: call eval()"
    if any(type(t) not in PLAIN or t.layout != torch.strided for t in tensors):
        return "a weight is quantized, sharded or sparse"
    if len({tensor.device for tensor in tensors}) != 1:
        return "its layers are not on one device"
    return None
