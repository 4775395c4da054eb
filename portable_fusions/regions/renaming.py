"""One trace for a module's parts under any names, as when each request brings its own adapter.

A trace is made of, and run on, a twin with neutral names. It ends wherever the code does more with
a name than to look it up among the twin's attributes, and it is checked anew for each set of names.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleDict, ParameterDict

from portable_fusions.capture.watching import Watch
from portable_fusions.compat import module_state
from portable_fusions.compat.frames import NEUTRAL

_MOST_CHECKED = 1024  # sets of names that are remembered


def _names_in(modules: list[Module]) -> list[str]:
    """The keys of each dict of parts whose owner names one of them in an attribute. Those first."""
    chosen: dict[str, None] = {}
    others: dict[str, None] = {}
    for owner in modules:
        parts = module_state.children(owner).values()
        keys = [key for x in parts if isinstance(x, ModuleDict | ParameterDict) for key in x]
        values = vars(owner).values() if keys else ()
        listed = (x for each in values for x in (each if type(each) is list else [each]))
        if named := [each for each in listed if type(each) is str and each in keys]:
            chosen |= dict.fromkeys(named)
            others |= dict.fromkeys(keys)
    return [*chosen | others]


class _Shell:
    """Has a module's attributes."""


class _Twin:
    """``module`` shares all that has no name in it, or is None. The original is not kept alive."""

    def __init__(self, module: Module, stays: Callable[[Module], Any]) -> None:
        modules = [*module.modules()]
        self.names = {name: f"{NEUTRAL}{i}" for i, name in enumerate(_names_in(modules))}
        self._stays, self._is_whole = stays, True
        self._made: dict[int, Any] = {}
        twin = self._renamed(module) if self.names else module
        self.module = twin if twin is not module and self._is_whole else None
        self._made.clear()
        self._kind, self._shell = type(module), _Shell()
        self._shell.__dict__ = vars(module)
        self._watch = Watch()
        self._watch.contents([self._shell, *modules[1:]])

    def stands_for(self, module: Module) -> bool:
        is_same = type(module) is self._kind and vars(module) is vars(self._shell)
        return is_same and self._watch.holds()

    def _renamed(self, value: Any) -> Any:
        if type(value) is str:
            return self.names.get(value, value)
        if id(value) not in self._made:
            self._made[id(value)] = value  # for one that holds itself
            self._made[id(value)] = self._copied(value)
        return self._made[id(value)]

    def _copied(self, value: Any) -> Any:
        if isinstance(value, Module) and not self._stays(value):
            attributes = {key: self._renamed(each) for key, each in vars(value).items()}
            if any(each is not vars(value)[key] for key, each in attributes.items()):
                twin = object.__new__(type(value))
                vars(twin).update(attributes)
                return twin
        elif type(value) in (dict, list, tuple, set):
            parts = [x for pair in value.items() for x in pair] if type(value) is dict else [*value]
            new = [*map(self._renamed, parts)]
            if any(a is not b for a, b in zip(new, parts, strict=True)):
                pairs = zip(new[::2], new[1::2], strict=False)
                return dict(pairs) if type(value) is dict else type(value)(new)
        elif isinstance(value, Collection) and not isinstance(value, Tensor | Module):
            self._is_whole &= not any(type(each) is str and each in self.names for each in value)
        return value


class Twins:
    """Of the modules that a function is given. One that ``stays`` is left as it is."""

    def __init__(self, stays: Callable[[Module], Any]) -> None:
        self._stays = stays
        self._twins: weakref.WeakKeyDictionary[Module, _Twin] = weakref.WeakKeyDictionary()
        self._checked: set[Hashable] = set()

    def among(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Hashable]:
        """With twins for modules, and their names. The very same tuple if none has a twin."""
        twins = {i: self._of(each) for i, each in enumerate(args) if isinstance(each, Module)}
        made = {i: each.module for i, each in twins.items() if each.module is not None}
        names = tuple([(*each.names,) for each in twins.values()])
        return tuple([made.get(i, each) for i, each in enumerate(args)]) if made else args, names

    def _of(self, module: Module) -> _Twin:
        twin = self._twins.get(module)
        if twin is None or not twin.stands_for(module):
            twin = self._twins[module] = _Twin(module, self._stays)
        return twin

    def has_checked(self, trace: Any, names: Hashable) -> bool:
        return (weakref.ref(trace), names) in self._checked

    def note_check(self, trace: Any, names: Hashable) -> None:
        if len(self._checked) >= _MOST_CHECKED:
            self._checked.clear()
        self._checked.add((weakref.ref(trace), names))


def has_names(args: tuple[Any, ...]) -> bool:
    return any(_names_in([*each.modules()]) for each in args if isinstance(each, Module))
