"""Starts a replay before its trace's guards have run, so that the GPU works while they do.

A graph writes only to its own buffers. Its results are used only if the guards then hold, and the
call comes to this very graph with these very tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.runtime import obstacles

Inputs = dict[int, torch.Tensor]  # by their places among a graph's
Replay = Callable[[Inputs], tuple[Any, Any] | None]  # gives the graph and its results

_address = torch.UntypedStorage.data_ptr


class Guess:
    """That the next call is like one that has been replayed. It keeps no weight alive."""

    def __init__(
        self, replay: Replay, given: list[Any], copied: Inputs, weights: list[Any]
    ) -> None:
        self.replay, self._count = replay, len(given)
        found = {id(each): place for place, each in enumerate(given)}
        self._places = {position: found.get(id(each), -1) for position, each in copied.items()}
        self.is_possible = bool(copied) and -1 not in self._places.values()
        self._are_alike = compat.likeness(*copied.values()) if self.is_possible else None
        self._in_inference = torch.is_inference_mode_enabled()
        storages = [each.untyped_storage() for each in weights]
        self._storages, self._extents = [*map(weakref.ref, storages)], _extents(storages)

    def inputs_among(self, given: list[Any]) -> Inputs | None:
        """Those to copy into the graph, if it can run on them and its weights' memory is there."""
        is_like = (
            len(given) == self._count and torch.is_inference_mode_enabled() == self._in_inference
        )
        if not (self._are_alike and is_like):
            return None
        inputs = {position: given[place] for position, place in self._places.items()}
        if obstacles.in_arguments([*inputs.values()]) or not self._are_alike(*inputs.values()):
            return None
        try:
            extents = _extents([each() for each in self._storages])
        except TypeError:  # one has been freed
            return None
        return inputs if extents == self._extents else None


def _extents(storages: list[Any]) -> list[int]:
    return [*map(_address, storages), *map(torch.UntypedStorage.nbytes, storages)]


class Lookahead:
    """For one compiled graph. It guesses once a graph has been replayed twice in a row."""

    def __init__(self) -> None:
        self._guess: Guess | None = None
        self._latest: Any = None

    def start(self, given: list[Any]) -> Call:
        """For a call with these arguments. A guess that it does not bear out is dropped."""
        guess, self._guess = self._guess, None
        inputs = guess and guess.inputs_among(given)
        graph, results = (guess and inputs and guess.replay(inputs)) or (None, None)
        return Call(self, given, guess, inputs or {}, graph, results)

    def note(self, call: Call, key: Any, make: Callable[[], Guess]) -> None:
        """That call has come to the graph with this key."""
        if key == self._latest:
            holds = call.guess and (call.graph or not call.guess.is_possible)
            self._guess = call.guess if holds else make()
        self._latest = key


@dataclass(slots=True)
class Call:
    """A context, around the guards and the run. With a ``graph``, that has made the ``results``."""

    lookahead: Lookahead
    given: list[Any]
    guess: Guess | None
    _inputs: Inputs
    graph: Any
    results: Any
    _token: Any = None

    def __enter__(self) -> None:
        self._token = current.set(self)

    def __exit__(self, *error: object) -> None:
        current.reset(self._token)

    def has_run(self, graph: Any, inputs: Sequence[Any]) -> bool:
        if graph is not self.graph or any(inputs[i] is not x for i, x in self._inputs.items()):
            self.graph = None
        return self.graph is not None


current: ContextVar[Call | None] = ContextVar("portable_fusions.ahead", default=None)
