"""Notices a change to code, to what code reaches by name, or to the attributes of modules.

Fused calls and replays skip that code, so each asks a :class:`Watch` first.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from portable_fusions.capture import bytecode
from portable_fusions.compat import module_state, namespaces

ABSENT: Any = type("Absent", (), {})()
# What calling a module, and reading its attributes, goes through.
MODULE_PROTOCOL = (
    "__call__",
    "_wrapped_call_impl",
    "_call_impl",
    "__getattr__",
    "__getattribute__",
)
_NAMESPACES = types.ModuleType, type, types.FunctionType


def is_code(value: Any) -> bool:
    is_method = isinstance(value, property | staticmethod | classmethod)
    is_callable = callable(value) and not isinstance(value, torch.nn.Module)
    return is_method or is_callable or isinstance(value, types.ModuleType)


def functions_in(value: Any) -> list[Any]:
    """What a method, a property or a partial would call. Anything else is returned as it is."""
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return functions_in(value.__func__)
    if isinstance(value, property):
        return functions_in(value.fget)
    if isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.values()
        return [each for part in parts for each in functions_in(part)]
    return [value]


def is_versioned(container: Any) -> bool:
    """Whether its version is the best way to notice a change to what it now holds.

    That would miss the order of an ``OrderedDict``, and an ``update`` of any other empty dict.
    """
    if isinstance(container, OrderedDict):
        return not container and namespaces.ARE_VERSIONS_FREE
    return isinstance(container, dict) and bool(container)


class Watch:
    """Reads through it are remembered. It ``holds`` while each would give the same again.

    With ``only_code``, variables that hold data are not remembered, since Dynamo guards those.
    """

    def __init__(self, *, only_code: bool = False) -> None:
        self._only_code = only_code
        # What can change only with a write to a dict, which `namespaces.writes` notices.
        self._writes: object = None  # when all that was last found to hold
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._entries: dict[int, dict[Any, Any]] = {}  # what was read from each of those
        self._wholes: dict[int, dict[Any, Any]] = {}  # and a copy, if all was
        # What must be looked at every time.
        self._attributes: set[tuple[int, str]] = set()
        self._owners, self._names, self._values = list[Any](), list[str](), list[Any]()  # of those
        self._objects, self._classes, self._namespaces = list[Any](), list[type](), list[Any]()
        self._empty: list[Any] = []  # most containers are
        self._containers, self._copies = list[Any](), list[Any]()
        self._delicate: list[tuple[Any, Any]] = []  # those for which == is too lenient

    def holds(self) -> bool:
        writes = namespaces.writes()
        try:
            return (
                (writes == self._writes or self._dicts_hold(writes))
                and all(map(operator.is_, map(getattr, self._owners, self._names), self._values))
                and (not (self._objects or self._empty) or self._objects_hold())
            )
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return False  # tensors were compared, or a cell or a slot is empty

    def _dicts_hold(self, writes: object) -> bool:
        """Only those that were written to are compared: a write may have changed nothing."""
        versions = [*map(namespaces.version_of, self._dicts)]
        for place, version in enumerate(versions if versions != self._versions else ()):
            if version == self._versions[place]:
                continue
            if not self._is_alike(now := self._dicts[place]):
                return False
            if all(now[key] is was for key, was in self._wholes.get(id(now), {}).items()):
                self._versions[place] = version
            else:  # an equal object in place of a watched one can change, or go, unnoticed
                writes = None
        self._writes = writes
        return True

    def _is_alike(self, now: dict[Any, Any]) -> bool:
        entries, whole = self._entries[id(now)], self._wholes.get(id(now))
        is_same = all(now.get(key, ABSENT) is was for key, was in [*entries.items()])
        return is_same and (whole is None or _are_alike(now, whole))

    def _objects_hold(self) -> bool:
        return (
            all(map(operator.is_, map(vars, self._objects), self._namespaces))
            and [*map(type, self._objects)] == self._classes
            and not any(self._empty)
            and self._containers == self._copies
            and all(itertools.starmap(_are_alike, self._delicate))
        )

    def _entries_of(self, namespace: dict[Any, Any]) -> dict[Any, Any]:
        if id(namespace) not in self._entries:
            self._entries[id(namespace)] = {}
            self._versions.append(namespaces.version_of(namespace))
            self._dicts.append(namespace)
        return self._entries[id(namespace)]

    def read(self, namespace: dict[Any, Any], key: Any) -> Any:
        """An entry, or ``ABSENT``."""
        entries = self._entries_of(namespace)
        value = namespace.get(key, ABSENT)
        entries.setdefault(key, value)
        return value

    def contents(self, owners: list[Any]) -> list[tuple[Any, Any]]:
        """Each key and value among their attributes, and in every container there."""
        found: list[tuple[Any, Any]] = []
        seen: set[int] = set()
        self._classes += map(type, owners)
        self._namespaces += map(vars, owners)
        self._objects += owners
        ahead: list[Any] = [*map(vars, owners)]
        for container in ahead:
            if id(container) in seen:
                continue
            seen.add(id(container))
            self._remember(container)
            for key, x in (
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                if isinstance(x, dict | list | set) and module_state.bears_on_inference(str(key)):
                    ahead.append(x)
                else:
                    found += enumerate(x) if type(x) is tuple else [(key, x)]
        return found

    def _remember(self, container: Any) -> None:
        is_dict = isinstance(container, dict)
        if is_versioned(container):
            self._entries_of(container)
            self._wholes[id(container)] = dict(container)
        elif not container:
            self._empty.append(container)
        else:
            self._containers.append(container)
            self._copies.append(copy.copy(container))
            items = container.values() if is_dict else container
            if any(isinstance(each, int | float | torch.Tensor) for each in items):
                self._delicate.append((container, self._copies[-1]))

    def attribute(self, owner: Any, name: str) -> Any:
        """For one that no dict holds, such as a function's ``__code__``."""
        value = getattr(owner, name)
        if (id(owner), name) not in self._attributes:
            self._attributes.add((id(owner), name))
            self._owners.append(owner)
            self._names.append(name)
            self._values.append(value)
        return value

    def members(self, owner: Any, name: str) -> list[Any]:
        """What a Python module or a function has under the name, or a class and each base has."""
        if not isinstance(owner, type):
            found = [self._variable(vars(owner), name)]
        else:
            found = [
                vars(kind).get(name, ABSENT) if own is None else self.read(own, name)
                for kind in owner.__mro__
                for own in [namespaces.mutable_namespace(kind)]
            ]
        return [each for each in found if each is not ABSENT]

    def named_by(self, function: types.FunctionType) -> list[Any]:
        """Its defaults, and all that it reaches through globals and its closure.

        A dotted name is followed as far as Python modules, classes and functions go. If it ends
        at a module or a class, that may be asked for any attribute that the code names.
        """
        code = self.attribute(function, "__code__")
        found = list((function.__defaults__ and self.attribute(function, "__defaults__")) or ())
        if keywords := function.__kwdefaults__ and self.attribute(function, "__kwdefaults__"):
            found += [self.read(keywords, key) for key in keywords]
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=False))
        paths = [*bytecode.paths(code), *[("__class__",)] * ("__class__" in cells)]  # for super()
        for first, *rest in paths:
            value = self._cell(cells[first]) if first in cells else self._global(function, first)
            for name in rest:
                if not isinstance(value, _NAMESPACES):
                    break
                value, *_ = *self.members(value, name), ABSENT
            found += self._with_members(value, bytecode.attribute_names(code), set())
        return found

    def _with_members(self, value: Any, names: list[str], seen: set[int]) -> Iterator[Any]:
        yield value
        if isinstance(value, types.ModuleType | type) and id(value) not in seen:
            seen.add(id(value))
            for member in [each for name in names for each in self.members(value, name)]:
                yield from self._with_members(member, names, seen)

    def _global(self, function: Any, name: str) -> Any:
        value = self._variable(function.__globals__, name)
        return self._variable(function.__builtins__, name) if value is ABSENT else value

    def _variable(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, ABSENT)
        return self.read(namespace, name) if self._minds(value) else value

    def _cell(self, cell: types.CellType) -> Any:
        try:
            value = cell.cell_contents
        except ValueError:  # it is empty
            return ABSENT
        return self.attribute(cell, "cell_contents") if self._minds(value) else value

    def _minds(self, value: Any) -> bool:
        return not self._only_code or value is ABSENT or is_code(value)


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
