"""One form of step as a chain of graphs, cut wherever a layer writes the cache and attends.

Those two run in the gaps, with their true shapes, which is why no bit changes.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from portable_fusions.regions import attending
from portable_fusions.regions.attending import Lookup
from portable_fusions.regions.symbols import CONSTANTS
from portable_fusions.replay.gaps import Arguments, Gap, Gaps
from portable_fusions.replay.pools import Pool
from portable_fusions.replay.steps import Call, Inputs, Opaque, Step, like
from portable_fusions.spec import Unsupported
from portable_fusions.verify import bits

Run = Callable[[Any, list[Call]], Any]  # from the hidden states, through these layers

_KEYS, _VALUES = Opaque(), Opaque()  # what the cache returns
_IRREGULAR = "its layers do not each write the cache and then call transformers' attention"


class Attended(NamedTuple):
    """An attention call of an uncaptured step. Of its keys and values, only the step's own."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    result: torch.Tensor


class Observed(NamedTuple):
    step: Step
    inputs: Inputs
    heard: list[Attended]
    result: Any


def observe(step: Step, inputs: Inputs) -> Observed:
    """Run the step uncaptured. It is the only run that writes the cache."""
    heard = []

    def listen(lookup: Lookup, /, *args: Any, **kwargs: Any) -> Any:
        result = lookup.function()(*args, **kwargs)
        if len(args) >= 4 and all(isinstance(each, torch.Tensor) for each in args[1:4]):
            key, value = (each[..., -1:, :].clone() for each in args[2:4])
            heard.append(Attended(args[1], key, value, result[0]))
        return result

    return Observed(step, inputs, heard, _listening(listen, step.run))


def _listening(listen: Callable[..., Any], work: Callable[[], Any]) -> Any:
    token = attending.listener.set(listen)
    try:
        return work()
    finally:
        attending.listener.reset(token)


class _Cache(Opaque):
    """Notes an update and writes nothing."""

    __slots__ = ("updates",)

    def __init__(self) -> None:
        super().__init__()
        self.updates: list[tuple[Any, Any, Arguments]] = []

    def update(self, key: Any, value: Any, /, *args: Any, **kwargs: Any) -> tuple[Opaque, Opaque]:
        _require_fixed(args, kwargs)
        self.updates.append((key, value, Arguments(args, kwargs)))
        return _KEYS, _VALUES


class Capture:
    """Captures ``run`` on an observed step, and raises unless a replay gives the same bits.

    ``kernel_seconds`` is the part of that time in which the gaps' kernels were verified.
    """

    def __init__(self, pool: Pool, seen: Observed, run: Run) -> None:
        self._gaps: list[Gap] = []
        _, *graphs = pool.capture(functools.partial(self._record, seen, run))
        self._replay_first, *self._replays = (graph.replay for graph in graphs)
        self._check(seen)
        start = time.perf_counter()
        self.gaps = Gaps(self._gaps, seen.inputs.cache)
        self.kernel_seconds = time.perf_counter() - start

    def _record(self, seen: Observed, run: Run, cut: Callable[[], None]) -> None:
        step, inputs, heard, _ = seen
        self._buffers = [like(tensor) for tensor in inputs.copied]
        results = [like(attended.result) for attended in heard]
        self._buffers[0].zero_()  # a graph may not be empty
        cut()  # this first one is dropped, since in deterministic mode it fills what it allocates
        cache = _Cache()

        def stand_in(value: Any) -> Any:
            place = None if type(value) in CONSTANTS else inputs.places[id(value)]
            if isinstance(place, range):
                return tuple(self._buffers[index] for index in place)
            return value if place is None else cache if value is inputs.cache else Opaque(place)

        def listen(lookup: Lookup, /, *args: Any, **kwargs: Any) -> Any:
            is_next = len(cache.updates) - 1 == len(self._gaps) < len(heard)
            if not is_next or args[2] is not _KEYS or args[3] is not _VALUES:
                raise Unsupported(_IRREGULAR)
            _require_fixed(args[4:], kwargs)
            cut()
            result = results[len(self._gaps)]
            options = Arguments(args[4:], kwargs)
            self._gaps.append(Gap(*cache.updates[-1], lookup, args[0], args[1], options, result))
            return result, Opaque()

        calls = [
            Call(layer, tuple(map(stand_in, args)), {k: stand_in(v) for k, v in kwargs.items()})
            for layer, args, kwargs in step.calls
        ]
        self._result = _listening(listen, lambda: run(self._buffers[0], calls))
        if not len(cache.updates) == len(self._gaps) == len(heard) == len(calls):
            raise Unsupported(_IRREGULAR)

    def _check(self, seen: Observed) -> None:
        """Replay with attention's recorded results in place of the cache and of attention."""
        self._start(seen.inputs)
        for gap, replay, attended in zip(self._gaps, self._replays, seen.heard, strict=True):
            _require_same((gap.query, gap.key, gap.value), attended[:3])
            gap.result.copy_(attended.result)
            replay()
        _require_same([self._result], [seen.result])

    def _start(self, inputs: Inputs) -> None:
        for buffer, tensor in zip(self._buffers, inputs.copied, strict=True):
            buffer.copy_(tensor)
        self._replay_first()

    def replay(self, inputs: Inputs, attend: dict[Any, Any]) -> Any:
        self._start(inputs)
        self.gaps.run(inputs, attend, self._replays)
        return self._result.clone()


def _require_fixed(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Each is a constant, a weight or a step's own argument, so the check need not see it."""
    for nested in [each for each in kwargs.values() if type(each) is dict]:
        _require_fixed((), nested)
    given = [*args, *(each for each in kwargs.values() if type(each) is not dict)]
    computed = (each for each in given if type(each) is not Opaque or each.index is None)
    if any(type(each) not in (*CONSTANTS, torch.nn.Parameter) for each in computed):
        raise Unsupported("its layers compute more for attention than queries, keys and values")


def _require_same(replayed: Sequence[Any], expected: Sequence[Any]) -> None:
    for ours, its in zip(replayed, expected, strict=True):
        if not bits.are_identical(ours, its):
            raise Unsupported("a replay gave other bits than the uncaptured step")
