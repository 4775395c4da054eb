"""Collects the calls that a decoder's own loop makes to its layers, so that they can run as one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import torch

from portable_fusions import compat
from portable_fusions.spec import PLAIN, Unsupported

CONSTANTS = bool, int, float, str, type(None), type(Ellipsis), torch.dtype, torch.device


class Opaque:
    """Stands for the value at ``index`` in a step's list. Code may pass it on, and no more."""

    __slots__ = ("index",)

    def __init__(self, index: Any = None) -> None:
        self.index = index

    def _refuse(self, *others: Any) -> NoReturn:
        raise Unsupported("code other than attention reads the mask, positions or cache")

    __bool__ = __eq__ = __getattr__ = __getitem__ = __hash__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = _refuse


PENDING = Opaque()  # the hidden states of a layer that has not run yet


class Call(NamedTuple):
    """Its arguments are those after the hidden states."""

    layer: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Step:
    """``finish`` gives the last layer's result. Until it ``has_started``, no layer has run.

    If the first is given no cache, the step ``is_direct``: each runs when it is called. So
    does any that is called after the last.
    """

    def __init__(self, layers: list[torch.nn.Module], finish: Callable[[Step], Any]) -> None:
        self.hidden: Any = None
        self.calls: list[Call] = []
        self.has_started = self.is_direct = False
        self._layers, self._finish = layers, finish

    def stand_ins(self) -> list[_Deferred]:
        return [_Deferred(self, layer) for layer in self._layers]

    def add(self, hidden: Any, call: Call) -> Any:
        if not self.calls and not self.is_direct:
            self.is_direct = not _caches_in(call.args, call.kwargs)
        if self.is_direct or self.has_started:
            return run(hidden, [call])
        if not self.calls:
            self.hidden = hidden
        elif hidden is not PENDING:
            raise Unsupported("a layer is not given the result of the one before")
        self.calls.append(call)
        if len(self.calls) < len(self._layers):
            return PENDING
        self.has_started = True
        return self._finish(self)

    def run(self) -> Any:
        return run(self.hidden, self.calls)


def _caches_in(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Their keyword differs between versions of transformers."""
    return [each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length")]


def rewinder(args: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
    """For a step that starts over, since a decoder may add to its cache before the first layer."""
    owns = [getattr(each, "__dict__", {}) for each in _caches_in(args, kwargs)]
    dicts = [(own, dict(own)) for own in owns]
    lists = [(each, [*each]) for own in owns for each in own.values() if type(each) is list]

    def rewind() -> None:
        for own, was in dicts:
            own.clear()
            own.update(was)
        for each, items in lists:
            each[:] = items

    return rewind


def run(hidden: Any, calls: list[Call]) -> Any:
    for layer, args, kwargs in calls:
        hidden = layer(hidden, *args, **kwargs)
    return hidden


def twin(module: torch.nn.Module, **replaced: Any) -> torch.nn.Module:
    """A shallow copy with some attributes replaced. It shares the module's parts and hooks.

    Its ``forward`` is not patched, and what that assigns to it is assigned to the module.
    """
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), forward=functools.partial(_forward, module, weakref.ref(copy)))
    vars(copy).update(replaced)
    return copy


def _forward(module: Any, reference: Any, /, *args: Any, **kwargs: Any) -> Any:
    copy = reference()
    before = dict(vars(copy))
    try:
        return type(module).forward(copy, *args, **kwargs)
    finally:
        vars(module).update({k: v for k, v in vars(copy).items() if before.get(k, copy) is not v})


class _Deferred:
    __slots__ = ("_layer", "_step")

    def __init__(self, step: Step, layer: torch.nn.Module) -> None:
        self._step, self._layer = step, layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, hidden: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._step.add(hidden, Call(self._layer, args, kwargs))


class Once:
    """Stands for a module beside the layers whose calls may have effects, such as a hook's.

    A step that cannot be deferred starts over. ``again`` then gives each result a second time.
    """

    __slots__ = ("_module", "_results")

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._results: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(each is PENDING for each in (*args, *kwargs.values())):
            raise Unsupported("not every layer has been called")
        result = self._module(*args, **kwargs)
        self._results.append(compat.map_tensors(torch.clone, result))  # the caller may write to it
        return result

    def again(self) -> Once:
        return _Again(self._module, self._results)


class _Again(Once):
    __slots__ = ()

    def __init__(self, module: torch.nn.Module, results: list[Any]) -> None:
        self._module, self._results = module, results

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._results.pop(0) if self._results else self._module(*args, **kwargs)


class Inputs:
    """A step's arguments, by how they reach a graph. Steps of one ``form`` can share a capture.

    ``copied`` go into its buffers: the hidden states and the rotary tables. ``passed`` go around
    it, to the cache and to attention. ``places`` has the positions in those lists, by identity.
    """

    def __init__(self, step: Step) -> None:
        self.copied: list[torch.Tensor] = [step.hidden]
        self.passed: list[Any] = []
        self.places: dict[int, range | int] = {}
        calls: list[Hashable] = []
        known: dict[Hashable, Hashable] = {}
        for layer, args, kwargs in step.calls:
            given = (*args, *kwargs.values())
            key = (*kwargs, *map(id, given))  # most layers get the very same arguments
            if key not in known:
                known[key] = (*kwargs, *map(self._place, given))
            calls += layer, known[key]
        self.cache: Any = _caches_in(self.passed, {})[0]
        if not all(map(_is_copyable, self.copied)):
            raise Unsupported("the hidden states or the tables are not plain, dense and aligned")
        self.form: Hashable = (*layouts(self.copied), *calls, self.places.get(id(self.cache)))

    def _place(self, value: Any) -> Hashable:
        if type(value) in CONSTANTS:
            return (repr(value),)  # which tells -0.0 from 0.0
        place = self.places.get(id(value))
        if place is None:
            if type(value) is tuple:
                place = range(len(self.copied), len(self.copied) + len(value))
                self.copied += value
            else:
                place = len(self.passed)
                self.passed.append(value)
            self.places[id(value)] = place
        return place


def like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def layouts(tensors: list[torch.Tensor]) -> list[Hashable]:
    return [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def _is_copyable(tensor: Any) -> bool:
    is_dense = type(tensor) in PLAIN and not tensor.is_nested and tensor.is_contiguous()
    return is_dense and not tensor.data_ptr() % 16
