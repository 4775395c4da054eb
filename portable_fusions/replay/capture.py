"""One form of step as a chain of graphs, cut wherever a layer writes the cache and attends.

Those two run in the gaps, with their true shapes, which is why no bit changes. The layers go
through the compiler as one program, so a kernel may span the end of a layer.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from portable_fusions import compat
from portable_fusions.kernels import threads
from portable_fusions.replay.attending import Lookup, overheard
from portable_fusions.replay.budget import GRAPH_BYTES
from portable_fusions.replay.caches import KEYS, VALUES, StandIn, Stored
from portable_fusions.replay.gaps import Arguments, Gap, Gaps
from portable_fusions.replay.inputs import Inputs, like
from portable_fusions.replay.pools import Pool
from portable_fusions.replay.steps import CONSTANTS, Call, Opaque, Pending, Step, run
from portable_fusions.replay.taping import Tape
from portable_fusions.runtime import ledger, modes
from portable_fusions.spec import Unsupported
from portable_fusions.verify import bits

_IRREGULAR = (
    "its layers do not pass the cache's keys and values straight to transformers' attention"
)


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
            key, value = _newest(*args[2:4])
            heard.append(Attended(args[1], key, value, result[0]))
        return result

    return Observed(step, inputs, heard, _eagerly(step.hidden, step.calls, listen))


def _eagerly(hidden: torch.Tensor, calls: list[Call], listen: Callable[..., Any]) -> Any:
    with modes.mode("off"), ledger.suspended():
        return run(hidden, [each._replace(layer=overheard(each.layer, listen)) for each in calls])


class Capture:
    """Captures an observed step, and raises unless a replay gives the same bits.

    ``size`` is the bytes that it holds. ``kernel_seconds`` is the part of its making in which its
    kernels were compiled and verified.
    """

    def __init__(self, pool: Pool, seen: Observed, cache: StandIn) -> None:
        from portable_fusions.capture.graphs import Compiled

        self._buffers = [like(each).copy_(each) for each in seen.inputs.copied]
        self._gaps: list[Gap] = []
        self._extras: Arguments | None = None  # if the last layer returns a tuple
        cuts: list[Callable[[], None]] = []  # during the capture
        tape = Tape([*self._buffers, *cache.buffers.values()])
        graphs = [tape.graph]
        try:
            self._refill(seen, cache)
            self._tape(seen, cache, tape, cuts)
            compiled = Compiled(torch.fx.GraphModule({}, tape.graph), is_modules=True)
            graphs.append(compiled.graph)
            start = time.perf_counter()
            compiled.compile_ahead()
            self._refill(seen, cache)
            compiled.run(*tape.inputs)
            threads.finish(at_once=True)
            self.kernel_seconds, self.outcome = time.perf_counter() - start, compiled.outcome()

            def record(cut: Callable[[], None]) -> None:
                cuts.append(cut)
                self._result = compiled.run(*tape.inputs)

            self._replay_first, *self._replays = (each.replay for each in pool.capture(record))
        finally:  # or a graph's cycles would keep the weights alive
            for node in (node for graph in graphs for node in graph.nodes):
                node.meta.clear()
            cuts.clear()
        read = cache.reads.of(seen.inputs.cache)
        if read is None:
            raise Unsupported("an update changes what its layers read from the cache")
        self._check(seen, cache, read)
        self._states = _States([cache.buffers[each] for each in cache.states], cache.reads.states)
        held = *self._buffers, *(gap.result for gap in self._gaps), *cache.buffers.values()
        self.size = sum(each.nbytes for each in held) + GRAPH_BYTES * (len(self._gaps) + 1)
        start = time.perf_counter()
        self.gaps = Gaps(self._gaps, read)
        self.kernel_seconds += time.perf_counter() - start
        self.outcome.unmatched.update(f"{name}: {why}" for name, why in self.gaps.left.items())

    def _tape(
        self, seen: Observed, cache: StandIn, tape: Tape, cuts: list[Callable[[], None]]
    ) -> None:
        """The layers' own code, with attention's recorded results."""
        step, inputs, heard, _ = seen
        results = [like(each.result).copy_(each.result) for each in heard]
        cache.updates.clear()
        gaps, owner = self._gaps, weakref.ref(self)

        def stand_in(value: Any) -> Any:
            place = None if type(value) in (*CONSTANTS, Pending) else inputs.places[id(value)]
            if isinstance(place, range):
                return tuple(self._buffers[index] for index in place)
            if value is inputs.cache:
                return cache.cache
            return value if place is None else Opaque(place)

        def listen(lookup: Lookup, /, *args: Any, **kwargs: Any) -> Any:
            if (number := len(gaps)) >= len(heard):
                raise Unsupported(_IRREGULAR)
            holder, key, value, update = _source(cache, *args[2:4])
            _require_fixed(args[4:], kwargs)
            options, result = Arguments(args[4:], kwargs), results[number]
            gaps.append(Gap(holder, key, value, update, lookup, args[0], args[1], options, result))
            tape.add(attention, (number, args[1], key, value), result)
            return result, Opaque()

        attention = _attention(owner, cuts)
        calls = [each.mapped(stand_in) for each in step.calls]
        with tape:
            result = _eagerly(self._buffers[0], calls, listen)
        if type(result) is tuple:
            result, self._extras = result[0], Arguments(result[1:], {})
            _require_fixed(*self._extras)
        tape.graph.output(tape.spelled(result))
        cache.require_unchanged()
        if cache.updates or len(gaps) != len(heard):
            raise Unsupported(_IRREGULAR)

    def _refill(self, seen: Observed, cache: StandIn) -> None:
        """The layers may have written to these."""
        for buffer, tensor in zip(self._buffers, seen.inputs.copied, strict=True):
            buffer.copy_(tensor)
        for state, buffer in cache.buffers.items():
            buffer.copy_(state.value)
        for gap, attended in zip(self._gaps, seen.heard, strict=False):
            gap.result.copy_(attended.result)

    def _check(self, seen: Observed, cache: StandIn, read: list[Any]) -> None:
        """Replay with attention's recorded results in place of the updates and of attention."""
        self._refill(seen, cache)
        self._replay_first()
        for gap, replay, attended in zip(self._gaps, self._replays, seen.heard, strict=True):
            layer = read[gap.holder]
            kept = (gap.key, gap.value) if gap.update else _newest(layer.keys, layer.values)
            _require_same((gap.query, *kept), attended[:3])
            gap.result.copy_(attended.result)
            replay()
        _require_same([self._result], [seen.result[0] if self._extras else seen.result])
        states = [read[place] for place in cache.reads.states]
        _require_same([cache.buffers[each] for each in cache.states], states)

    def replay(self, inputs: Inputs, read: list[Any], attend: dict[Any, Any]) -> Any:
        for buffer, tensor in zip(self._buffers, inputs.copied, strict=True):
            buffer.copy_(tensor)
        self._states.fill(read)
        try:
            self._replay_first()
            self.gaps.run(inputs.passed, read, attend, self._replays)
        finally:  # after an error too, the layers that ran have written theirs
            self._states.write_back(read)
        hidden = self._result.clone()
        return (hidden, *self._extras.filled(inputs.passed)[0]) if self._extras else hidden


class _States:
    """The buffers of the states at these places among the reads. One launch copies each dtype."""

    def __init__(self, buffers: list[torch.Tensor], places: list[int]) -> None:
        self._groups: dict[torch.dtype, dict[int, torch.Tensor]] = {}
        for place, buffer in zip(places, buffers, strict=True):
            self._groups.setdefault(buffer.dtype, {})[place] = buffer

    def fill(self, read: list[Any]) -> None:
        for group in self._groups.values():
            compat.copy_each([*group.values()], [read[place] for place in group])

    def write_back(self, read: list[Any]) -> None:
        for group in self._groups.values():
            compat.copy_each([read[place] for place in group], [*group.values()])


def _source(cache: StandIn, keys: Any, values: Any) -> tuple[int, Any, Any, Arguments | None]:
    """The start of a gap in which attention is given these."""
    if keys is KEYS and values is VALUES and len(cache.updates) == 1:
        holder, key, value, args, kwargs = cache.updates.pop()
        _require_fixed(args, kwargs)
        return holder, key, value, Arguments(args, kwargs)
    if type(keys) is type(values) is Stored and not cache.updates:
        holder, _ = keys.index
        if (keys.index, values.index) == ((holder, "keys"), (holder, "values")):
            return holder, None, None, None
    raise Unsupported(_IRREGULAR)


def _newest(*kept: torch.Tensor) -> list[torch.Tensor]:
    return [each[..., -1:, :].clone() for each in kept]


def _attention(owner: Any, cuts: list[Callable[[], None]]) -> Callable[..., Any]:
    """Stands for each gap in the program."""

    def attention(number: int, query: Any, key: Any, value: Any) -> Any:
        gaps = owner()._gaps
        for cut in cuts:
            cut()
            gaps[number] = gaps[number]._replace(query=query, key=key, value=value)
        return gaps[number].result

    return attention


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
