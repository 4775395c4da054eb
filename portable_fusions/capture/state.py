"""Notices a change to the attributes of modules, where no guard of Dynamo's looks at them."""

from __future__ import annotations

import collections
import copy
import operator
from typing import Any

import torch

from portable_fusions.capture import watching
from portable_fusions.compat import module_state, namespaces


class State:
    """Some objects' attributes, and the contents of every container among them."""

    def __init__(self, owners: list[Any]) -> None:
        found: dict[int, Any] = {}
        self._holders: list[Any] = []  # the container of each tensor, and its key there
        self._keys: list[Any] = []
        self._owners, self._namespaces = owners, [*map(vars, owners)]
        self._kinds = [*map(type, owners)]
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
                and [*map(type, self._owners)] == self._kinds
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
