"""Replays one of an owner's functions as one graph, with all the blocks that it calls.

Such a trace takes as long as one for each block. So it is made only if the GPU still waits for the
host while the blocks are replayed one by one, and they serve each call that it does not fit.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from portable_fusions import costs, device
from portable_fusions.capture import sources, splitting
from portable_fusions.capture.tracing import TraceError, Tracer, given_to
from portable_fusions.compat.frames import Cursor, Place
from portable_fusions.regions.paying import FEWEST_REPLAYED
from portable_fusions.regions.pieces import Regions, objection
from portable_fusions.regions.waiting import Pace
from portable_fusions.replay import pools
from portable_fusions.replay.traces import Declined
from portable_fusions.runtime import ledger, obstacles
from portable_fusions.spec import Unsupported

_MOST_TRACES = 4
_EARNS_A_TRACE = 1024  # calls that its traces have served
_MOST_MISSES = 64  # calls in a row that fit no trace, after which none is asked again
_MOST_SPLITS = 8  # one inside the other
_SLACK = 2.0  # a host that is busy for half of a call has mostly kept the GPU waiting at its start

# Inside a joint that may yet be traced, and would take in any other.
_is_awaited = ContextVar("portable_fusions.joints.awaited", default=False)


class Joint:
    """A ``forward``, the function inside its decorator, or a piece of either.

    Where no trace can be made, the function is split, and its pieces are joints in their turn.
    ``places`` are the steps at which the trace of a function around this one has ended.
    """

    def __init__(
        self, group: Regions, function: Any, places: list[Place] | None = None, depth: int = 0
    ) -> None:
        self._group, self.function, self._depth = group, function, depth
        self._tracer, self._pace = Tracer(group.name), Pace(_SLACK)
        self._traces_left, self._misses, self._served = _MOST_TRACES, 0, 0
        self._places, self._is_urgent = places or [], places is not None
        self._is_due = False  # its last call was timed, and replayed several graphs
        self._has_failed = False
        self._split: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._parts: list[Joint] = []
        self._inner: Joint | None = None

    def compiled(self) -> Iterator[Any]:
        """The graph of its latest trace, or else those of its parts."""
        own = [each.compiled for each in self._tracer.traces[:1] if each.compiled]
        yield from own or (each for part in self._parts for each in part.compiled())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.function
        if self._tracer.traces and not obstacles.present():
            trace, is_declined = self._tracer.find(function, args, kwargs), False
            if trace and trace.is_trusted and self._is_replayable(trace, args, kwargs):
                try:
                    return self._run(trace, args, kwargs)
                except Declined:
                    is_declined = True
            self._misses += 1
            if self._misses > _MOST_MISSES:
                self._tracer.traces = ()
                self._traces_left *= not is_declined
            if is_declined:
                return function(*args, **kwargs)
        if (split := self._split) and splitting.is_made_from(split[1], function):
            return split[0](*args, **kwargs)
        if not self._traces_left:
            return function(*args, **kwargs)
        is_due = self._is_urgent or (self._is_due and self._pace.waits_for_host())
        self._is_urgent = self._is_due = False
        if is_due and not _is_awaited.get() and not obstacles.present():
            return self._join(args, kwargs)
        token = _is_awaited.set(_is_awaited.get() or not self._has_failed)
        try:
            return self._timed(args, kwargs) if self._pace.is_due() else function(*args, **kwargs)
        finally:
            _is_awaited.reset(token)

    def _run(self, trace: Any, args: Any, kwargs: Any) -> Any:
        result = trace.run(self.function, args, kwargs)
        self._misses, self._served = 0, self._served + 1
        if not self._served % _EARNS_A_TRACE:
            self._traces_left = min(self._traces_left + 1, _MOST_TRACES)
        return result

    def _is_replayable(self, trace: Any, args: Any, kwargs: Any) -> bool:
        compiled, replays, name = trace.compiled, self._group.replays, self._group.name
        if compiled.replays is not replays:
            replayer = replays(compiled, name)
            if not replayer.stand_for_blocks(trace.inputs(self.function, args, kwargs)):
                costs.log.info("%s is not joined: %s", name, replayer.note)
                self._drop(trace)
                return False
            compiled.replayer, compiled.replays = replayer, replays
        return True

    def _drop(self, trace: Any) -> None:
        """Another would fare no better."""
        self._tracer.traces = tuple(each for each in self._tracer.traces if each is not trace)
        self._traces_left = 0

    def _timed(self, args: Any, kwargs: Any) -> Any:
        places = device.of_tensors(given_to(args, kwargs))
        where = next((each for each in places if each.has_graphs and not each.is_capturing()), None)
        if where is None or pools.unsteady(where):
            return self.function(*args, **kwargs)
        replays = self._group.replays
        before, spent = replays.count, costs.process.counts.total()
        result = self._pace.timed(where, lambda: self.function(*args, **kwargs))
        is_warm = costs.process.counts.total() == spent
        self._is_due = is_warm and replays.count > before + 1 and not _has_cache(result)
        return result

    def _join(self, args: Any, kwargs: Any) -> Any:
        from portable_fusions.capture import branches
        from portable_fusions.compat import dynamo

        function, cursor = self.function, Cursor(objection, (), condition_of=branches.condition_of)
        if dynamo.stance() != "default":
            return function(*args, **kwargs)
        if self._split_at(self._places):
            return self(*args, **kwargs)
        self._traces_left, self._misses = max(0, self._traces_left - 1), 0
        trace = None
        try:
            trace = self._tracer.find_or_trace(function, args, kwargs, cursor=cursor)
        except TraceError:
            self._has_failed = True
            if not cursor.culprit:  # a hook may go again
                self._traces_left *= self._split_at(cursor.places())
        except Unsupported:
            pass
        if trace is None:
            return self(*args, **kwargs)
        if trace.fault or not trace.compiled or trace.compiled.calls_made < FEWEST_REPLAYED:
            self._drop(trace)
            return function(*args, **kwargs)
        with ledger.suspended():  # its blocks are fused, so a failure is no fallback
            result = self._tracer.check(trace, function, args, kwargs)
        if trace.fault:
            self._drop(trace)
        self._pace = Pace(_SLACK)
        return result

    def _split_at(self, places: list[Place]) -> bool:
        """Not inside a loop, whose blocks have their own graphs."""
        function, self._places = self.function, []
        own = [each for each in places if each.code is function.__code__][-1:]
        if not own or self._depth >= _MOST_SPLITS or _is_in_loop(function, own[0]):
            return False
        parts: list[Joint] = []

        def part(function: Any, known: list[Place] | None = None) -> Joint:
            parts.append(Joint(self._group, function, known or [], self._depth + 1))
            return parts[-1]

        if isinstance(wrapped := getattr(function, "__wrapped__", None), types.FunctionType):
            self._inner = part(wrapped, places[: places.index(own[0])])
        whose, inner = splitting.whose(function), self._inner
        made = splitting.split(
            function, own, part, lambda callee: inner if inner and callee is wrapped else callee
        )
        if made:
            self._split, self._parts = (made, whose), parts
        return bool(made)


def _is_in_loop(function: Any, place: Place) -> bool:
    tree = sources.tree_of(function)
    loops = [x for x in ast.walk(tree) if isinstance(x, ast.For | ast.While)] if tree else []
    return any(each.lineno <= place.line <= (each.end_lineno or 0) for each in loops)


def _has_cache(result: Any) -> bool:
    """A call that makes one could be traced, but never replayed."""
    parts = result.values() if isinstance(result, Mapping) else result
    return isinstance(result, Mapping | tuple) and any(hasattr(x, "get_seq_length") for x in parts)
