"""Collects the calls that a decoder's own loop makes to its layers, so that they can run as one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from portable_fusions import compat
from portable_fusions.spec import Unsupported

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


class Pending(Opaque):
    """Stands for the result of a layer that has not run yet, or for that part of a tuple."""

    __slots__ = ("__weakref__",)


class Call(NamedTuple):
    """Its arguments are those after the hidden states. One that ``unpacks`` follows a tuple."""

    layer: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    unpacks: bool = False

    def given(self) -> tuple[Any, ...]:
        return *self.args, *self.kwargs.values()

    def mapped(self, change: Callable[[Any], Any]) -> Call:
        kwargs = {key: change(each) for key, each in self.kwargs.items()}
        return self._replace(args=tuple(map(change, self.args)), kwargs=kwargs)

    def after(self, result: Any) -> tuple[Any, Call]:
        """Its hidden states, and the call with the other parts of that result in their places."""
        if not self.unpacks:
            return result, self
        call = self.mapped(lambda each: result[each.index] if type(each) is Pending else each)
        return result[0], call._replace(unpacks=False)


Nones = tuple[bool, ...]  # which parts of a tuple are None


class Step:
    """``finish`` gives the last layer's result. Until it ``has_started``, no layer has run.

    If the first is given no cache, the step ``is_direct``: each runs when it is called. So
    does any that is called after the last. ``tuples`` has what the layers return in place of bare
    hidden states, by the ``key`` of the first one's arguments. With None there, the step
    ``is_listening``: it is direct, and ``heard`` has what they do return.
    """

    def __init__(
        self,
        layers: list[torch.nn.Module],
        finish: Callable[[Step], Any],
        tuples: Mapping[Hashable, Nones | None],
    ) -> None:
        self.hidden: Any = None
        self.cache: Any = None
        self.calls: list[Call] = []
        self.has_started = self.is_direct = self.is_listening = False
        self.key: tuple[Any, ...] = ()
        self.heard: set[Nones] = set()
        self._layers, self._finish, self._tuples = layers, finish, tuples
        self._nones: Nones | None = ()
        self._given_out: list[list[weakref.ref[Pending]]] = []  # for each layer

    def stand_ins(self) -> list[_Deferred]:
        return [_Deferred(self, layer) for layer in self._layers]

    def add(self, hidden: Any, call: Call) -> Any:
        if not self.calls and not self.is_direct:
            self._begin(call)
        if self.is_direct or self.has_started:
            result = run(hidden, [call])
            self.heard.add(tuple(x is None for x in result) if type(result) is tuple else ())
            return result
        if not self.calls:
            self.hidden = hidden
        elif hidden is not self._given_out[-1][0]():
            raise Unsupported("a layer is not given the result of the one before")
        elif self._nones:
            call = call.mapped(self._taken_back)._replace(unpacks=True)
        self.calls.append(call)
        if len(self.calls) < len(self._layers):
            return self._pending()
        if any(each() is not None for parts in self._given_out[:-1] for each in parts):
            raise Unsupported("its loop keeps what the layers return")
        self.has_started = True
        return self._finish(self)

    def _begin(self, call: Call) -> None:
        self.key = tuple([x if type(x) in CONSTANTS else type(x) for x in call.given()])
        self._nones = self._tuples.get(self.key, ())
        self.cache, *_ = *caches_among(call.given()), None
        self.is_listening = self.cache is not None and self._nones is None
        self.is_direct = self.is_listening or self.cache is None

    def _pending(self) -> Any:
        parts = [
            None if is_none else Pending(i) for i, is_none in enumerate(self._nones or [False])
        ]
        self._given_out.append([weakref.ref(each) for each in parts if each is not None])
        return (*parts,) if self._nones else parts[0]

    def _taken_back(self, value: Any) -> Any:
        """A copy, so that only the loop can keep the original alive."""
        if type(value) is not Pending:
            return value
        if not any(value is each() for each in self._given_out[-1]):
            raise Unsupported("a layer is given a result of an earlier one")
        return Pending(value.index)

    def run_leader(self) -> None:
        """A first layer that makes something for the others, such as a bias for this length."""
        if self._nones and any(
            type(x) is Pending for call in self.calls[1:2] for x in call.given()
        ):
            first, second, *rest = self.calls
            self.hidden, second = second.after(run(self.hidden, [first]))
            self.calls = [second, *rest]

    def run(self) -> Any:
        return run(self.hidden, self.calls)


def caches_among(values: Iterable[Any]) -> list[Any]:
    """Their keyword differs between versions of transformers."""
    return [each for each in values if hasattr(type(each), "get_seq_length")]


def rewinder(args: Any, kwargs: dict[str, Any]) -> Callable[[], None]:
    """For a step that starts over, since a decoder may add to its cache before the first layer."""
    owns = [getattr(each, "__dict__", {}) for each in caches_among((*args, *kwargs.values()))]
    dicts = [(own, dict(own)) for own in owns]
    lists = [(each, [*each]) for own in owns for each in own.values() if type(each) is list]

    def rewind() -> None:
        for own, was in dicts:
            own.clear()
            own.update(was)
        for each, items in lists:
            each[:] = items

    return rewind


def run(result: Any, calls: list[Call]) -> Any:
    for call in calls:
        hidden, (layer, args, kwargs, _) = call.after(result)
        result = layer(hidden, *args, **kwargs)
    return result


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
        if any(isinstance(each, Opaque) for each in (*args, *kwargs.values())):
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
