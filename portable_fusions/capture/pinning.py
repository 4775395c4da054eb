"""A watch on the very objects that some of Dynamo's guards read, and on the ways to them.

A guard is *settled* if its object is reached by plain reads alone, from a module or a global name.
Its answer cannot change until something on that way does, so all of that is pinned.
"""

from __future__ import annotations

import ast
import itertools
import operator
import types
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.capture.watching import ABSENT, Watch, is_versioned
from portable_fusions.compat import module_state, namespaces
from portable_fusions.compat.guarding import Question
from portable_fusions.runtime import obstacles

Path = tuple[tuple[str, Any], ...]  # steps, each a method of `Pins` and its argument

_CONTAINERS = dict, OrderedDict, list, tuple, set, frozenset, torch.Size
_FIXED = (
    *(int, float, complex, bool, str, bytes, types.NoneType, types.CodeType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType
_PLAIN_LOOKUPS = [x.__getattribute__ for x in (object, type, dict, OrderedDict, tuple, list)]
_CALLS = {"type": "kind", "dict": "same", "list": "listed", "dict.keys": "listed"}
_dereference = getattr(operator, "call", weakref.ref.__call__)  # which is quicker, from Python 3.11


class Unsettled(Exception):
    """Code would run on the way, or something there can change unseen."""


def path_of(name: str) -> Path:
    """From Dynamo's spelling of an object. Raises :class:`Unsettled`."""
    try:
        return _path(ast.parse(name, mode="eval").body)
    except SyntaxError:
        raise Unsettled from None


def _path(node: ast.AST) -> Path:
    match node:
        case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant("args")), ast.Constant(place)):
            return (("argument", place),)
        case ast.Subscript(ast.Name("G"), ast.Constant(name)):
            return (("in_scope", name),)
        case ast.Subscript(owner, ast.Constant(key)):
            return *_path(owner), ("item", key)
        case ast.Attribute(owner, name):
            return *_path(owner), ("named", name)
        case ast.Call(owner, [], []):
            return *_path(owner), ("referent", None)
        case ast.Call(function, [owner], []) if step := _CALLS.get(ast.unparse(function)):
            return *_path(owner), (step, None)
        case ast.Call(ast.Attribute(ast.Name("object"), "__getattribute__"), [owner, name], []):
            return *_path(owner), ("own", getattr(name, "value", None))
    raise Unsettled


def _member(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), ABSENT)


def _items(container: Any) -> list[Any]:
    is_dict = isinstance(container, dict)
    return [*itertools.chain(*dict.items(container))] if is_dict else [*container]


def _require(condition: Any) -> None:
    if not condition:
        raise Unsettled


class Pins(Watch):
    """It keeps no module and no tensor alive. ``on_loss`` is called when a module is freed."""

    def __init__(self, scope: dict[str, Any], args: Sequence[Any], on_loss: Any = None) -> None:
        super().__init__()
        self._scope, self._on_loss = scope, on_loss
        self._given, self._found = args, dict[Path, Any]()  # until it is closed
        self._pinned: set[int] = set()
        self._kept: list[Any] = []  # so that no other object gets their addresses
        self._contents: dict[int, list[int]] = {}  # the addresses of what each container holds
        self._roots: dict[int, weakref.ref[Any]] = {}
        self._modules: list[weakref.ref[Any]] = []
        self._their_classes, self._their_dicts = list[type](), list[Any]()
        self._bare, self._bare_classes = list[Any](), list[type]()  # objects with no __dict__
        self._ordered, self._lengths, self._members = list[Any](), list[int](), list[int]()
        self._tensors: dict[int, tuple[Any, Any]] = {}  # where each is kept

    def pin(self, path: Path, question: Question) -> None:
        """All that decides a guard's answer. Raises :class:`Unsettled`."""
        value = self._follow(path)
        _require(value is not ABSENT or question is Question.PRESENCE)
        if question is Question.VALUE:
            self._pin_value(value)
        elif question is Question.KEYS or issubclass(type(value), set | OrderedDict):
            self._pin_contents(value)
        elif question is Question.LAYOUT:
            _require(id(value) in self._tensors)

    def close(self) -> None:
        """Nothing more is pinned."""
        self._holders = [holder for holder, _ in self._tensors.values()]
        self._keys = [key for _, key in self._tensors.values()]
        self._are_alike = compat.likeness(*[holder[key] for holder, key in self._tensors.values()])
        self._given, self._found = (), {}

    def holds_for(self, args: Sequence[Any]) -> bool:
        modules = [*map(_dereference, self._modules)]
        return (
            self.holds()
            and all(place < len(args) and args[place] is x() for place, x in self._roots.items())
            and [*map(type, modules)] == self._their_classes
            and all(map(operator.is_, map(vars, modules), self._their_dicts))
            and [*map(type, self._bare)] == self._bare_classes
            and [*map(len, self._ordered)] == self._lengths
            and [*map(id, itertools.chain(*self._ordered))] == self._members
            and self._are_alike(*map(operator.getitem, self._holders, self._keys))
        )

    def has_any(self, tensors: Sequence[Any]) -> bool:
        return not self._tensors.keys().isdisjoint(map(id, tensors))

    def _is_alike(self, now: dict[Any, Any]) -> bool:
        known = self._contents.get(id(now))
        is_same = known is None or known == [*map(id, _items(now))]
        return is_same and super()._is_alike(now)

    def _follow(self, path: Path) -> Any:
        if path not in self._found:
            owner, (step, key) = self._follow(path[:-1]) if path[1:] else None, path[-1]
            _require(owner is not ABSENT)
            value = getattr(self, f"_{step}")(owner, key)
            if type(value) is types.MappingProxyType:
                value = namespaces.behind(value)
            self._pin_object(value)
            self._found[path] = value
        return self._found[path]

    def _pin_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return _require(id(value) in self._tensors)
        if kind in _FIXED or kind is types.ModuleType or value is ABSENT:
            return None
        if id(value) in self._pinned:
            return None
        self._pinned.add(id(value))
        if issubclass(kind, type):
            for own in map(namespaces.mutable_namespace, self.attribute(value, "__mro__")):
                self._pin_contents(own or ())
        elif kind is types.FunctionType:
            self.attribute(value, "__code__")
        if issubclass(kind, torch.nn.Module):
            self._modules.append(weakref.ref(value, self._on_loss))
            self._their_classes.append(kind)
            self._their_dicts.append(vars(value))
        else:
            self._kept.append(value)
        if namespaces.mutable_namespace(kind) is not None:
            self._pin_object(kind)
            self._pin_attributes(value)
        return None

    def _pin_attributes(self, value: Any) -> None:
        kind = type(value)
        if not kind.__dictoffset__ or issubclass(kind, type):
            self._bare.append(value)
            self._bare_classes.append(kind)
            return
        self._pin_contents(own := object.__getattribute__(value, "__dict__"))
        if not issubclass(kind, torch.nn.Module):
            self._objects.append(value)
            self._classes.append(kind)
            self._namespaces.append(own)

    def _pin_contents(self, container: Any) -> None:
        """A subclass must leave reading to its base."""
        if id(container) in self._contents:
            return
        for name in "__len__", "__contains__", "__getitem__":
            member = _member(type(container), name)
            _require(member is ABSENT or getattr(member, "__objclass__", None) in _CONTAINERS)
        _require(issubclass(type(container), _CONTAINERS))
        is_dict, is_fixed = isinstance(container, dict), isinstance(container, tuple | frozenset)
        if not container and not is_versioned(container):
            self._empty.append(container)
        elif is_dict:
            self._entries_of(container)
        if container and not (is_fixed or is_versioned(container)):
            self._ordered.append(container)
            self._lengths.append(len(container))
            self._members += map(id, container)
        items = _items(container)
        self._kept += [x for x in items if not issubclass(type(x), torch.Tensor | torch.nn.Module)]
        self._kept.append(container)
        self._contents[id(container)] = [*map(id, items)]

    def _pin_value(self, value: Any) -> None:
        if type(value) not in _FIXED:
            _require(type(value) in (list, tuple, torch.Size))
            self._pin_contents(value)
            for each in value:
                self._pin_value(each)

    # The steps of a path.

    def _argument(self, _: None, place: int) -> Any:
        _require(place < len(self._given) and isinstance(self._given[place], torch.nn.Module))
        self._roots[place] = weakref.ref(self._given[place])
        return self._given[place]

    def _in_scope(self, _: None, name: str) -> Any:
        return self.read(self._scope, name)

    def _kind(self, owner: Any, _: None) -> Any:
        return type(owner)

    def _same(self, owner: Any, _: None) -> Any:
        _require(type(owner) is dict)
        return owner

    def _listed(self, owner: Any, _: None) -> Any:
        self._pin_contents(owner)
        return tuple(dict.keys(owner) if isinstance(owner, dict) else owner)

    def _referent(self, owner: Any, _: None) -> Any:
        _require(type(owner) is weakref.ref and isinstance(owner(), torch.nn.Module))
        return owner()

    def _item(self, owner: Any, key: Any) -> Any:
        self._pin_contents(owner)
        _require(key in (owner if isinstance(owner, dict) else range(len(owner))))
        if issubclass(type(value := owner[key]), torch.Tensor):
            _require(not obstacles.in_arguments([value]))
            self._tensors.setdefault(id(value), (owner, key))
        return value

    def _named(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is types.ModuleType:
            _require(name in vars(owner))
            return self.read(vars(owner), name)
        _require(_member(kind, "__getattribute__") in _PLAIN_LOOKUPS)
        value, fallback = self._own(owner, name), _member(kind, "__getattr__")
        if value is not ABSENT or fallback is ABSENT or _member(kind, name) is not ABSENT:
            return value
        _require(fallback is module_state.LOOK_UP)
        for table in (self._own(owner, each) for each in module_state.TABLES):
            self._pin_contents(table)
            if name in table:
                return self._item(table, name)
        return ABSENT

    def _own(self, owner: Any, name: str) -> Any:
        """As ``object.__getattribute__`` finds it. A method counts as absent."""
        kind, member = type(owner), _member(type(owner), name)
        is_class = issubclass(kind, type)
        _require(not issubclass(kind, torch.Tensor))
        if type(member) in _SLOTS:
            return self._slot(owner, name)
        _require(not hasattr(type(member), "__set__"))
        if is_class and (own := _member(owner, name)) is not ABSENT:
            _require(type(own) is types.FunctionType or not hasattr(type(own), "__get__"))
            return own
        if kind.__dictoffset__ and not is_class:
            _require(namespaces.mutable_namespace(kind) is not None)  # or its dict is not pinned
            if name in (state := object.__getattribute__(owner, "__dict__")):
                return self._item(state, name)
        is_method = type(member) is types.FunctionType
        _require(is_method or not hasattr(type(member), "__get__"))
        return ABSENT if is_method else member

    def _slot(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if name == "__class__":
            return kind
        if name == "__dict__":
            is_class = issubclass(kind, type)
            _require((own := namespaces.mutable_namespace(owner if is_class else kind)) is not None)
            return own if is_class else object.__getattribute__(owner, name)
        first = getattr(owner, name, ABSENT)
        _require(first is not ABSENT and first is getattr(owner, name))
        _require(not issubclass(kind, torch.nn.Module))
        return self.attribute(owner, name)
