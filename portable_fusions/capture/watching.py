"""Notices a change to code, or to what code reaches by name. Fused calls skip that code."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from portable_fusions.compat import namespaces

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


@functools.lru_cache(maxsize=2048)
def instructions(code: types.CodeType) -> tuple[tuple[str, Any], ...]:
    """Each one's name and argument, and then those of the functions that it defines."""
    own = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    inner = (instructions(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(each for each in itertools.chain(own, *inner) if each[0] != "EXTENDED_ARG")


def global_names(code: types.CodeType) -> list[str]:
    return [*dict.fromkeys(name for step, name in instructions(code) if step == "LOAD_GLOBAL")]


def attribute_names(code: types.CodeType) -> list[str]:
    loads = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
    return [*dict.fromkeys(name for step, name in instructions(code) if step in loads)]


def _paths(code: types.CodeType) -> Iterable[tuple[str, ...]]:
    """Each dotted name that starts outside the function, as ``torch.nn.functional.silu`` does."""
    paths: list[tuple[str, ...]] = []
    is_open = False
    for step, name in instructions(code):
        if step == "LOAD_GLOBAL" or (step == "LOAD_DEREF" and name in code.co_freevars):
            paths.append((name,))
            is_open = True
        elif is_open and step in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (name,)
        else:
            is_open = False
    return dict.fromkeys(paths)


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


class Watch:
    """Reads through it are remembered. It ``holds`` while each would give the very same object.

    With ``only_code``, variables that hold data are not remembered, since Dynamo guards those.
    """

    def __init__(self, *, only_code: bool = False) -> None:
        self._only_code = only_code
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._writes: object = None  # when those were last found to be the present ones
        self._entries: dict[int, dict[Any, Any]] = {}  # what was read from each of those
        self._attributes: set[tuple[int, str]] = set()
        self._owners, self._names, self._values = list[Any](), list[str](), list[Any]()  # of those

    def holds(self) -> bool:
        writes = namespaces.writes()
        is_quiet = writes == self._writes
        versions = self._versions if is_quiet else [*map(namespaces.version_of, self._dicts)]
        if not is_quiet and versions != self._versions:
            for namespace, version, known in zip(self._dicts, versions, self._versions):  # noqa: B905
                entries = self._entries[id(namespace)] if version != known else {}
                if any(namespace.get(key, ABSENT) is not was for key, was in entries.items()):
                    return False
            self._versions = versions
        self._writes = writes
        try:
            return all(map(operator.is_, map(getattr, self._owners, self._names), self._values))
        except ValueError:  # a closure's variable has been deleted
            return False

    def read(self, namespace: dict[Any, Any], key: Any) -> Any:
        """An entry, or ``ABSENT``."""
        if id(namespace) not in self._entries:
            self._entries[id(namespace)] = {}
            self._versions.append(namespaces.version_of(namespace))
            self._dicts.append(namespace)
        value = namespace.get(key, ABSENT)
        self._entries[id(namespace)].setdefault(key, value)
        return value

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
        paths = [*_paths(code), *[("__class__",)] * ("__class__" in cells)]  # for super()
        for first, *rest in paths:
            value = self._cell(cells[first]) if first in cells else self._global(function, first)
            for name in rest:
                if not isinstance(value, _NAMESPACES):
                    break
                value, *_ = *self.members(value, name), ABSENT
            found += self._with_members(value, attribute_names(code), set())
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
