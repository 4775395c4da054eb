"""Replays one of an owner's functions as one graph, with all the blocks that it calls.

Such a trace takes as long as one for each block. So it is made only if the GPU still waits for the
host while the blocks are replayed one by one, and they serve each call that it does not fit.
"""

from __future__ import annotations

import ast
import contextlib
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from portable_fusions import costs
from portable_fusions.capture import sources, splitting
from portable_fusions.capture.tracing import TraceError, Tracer, given_to
from portable_fusions.compat.frames import Cursor, Place
from portable_fusions.regions.paying import FEWEST_REPLAYED
from portable_fusions.regions.pieces import DOUBTFUL, Regions, objection
from portable_fusions.regions.waiting import Pace, replaying_device
from portable_fusions.replay import pools, steps
from portable_fusions.replay.traces import Declined
from portable_fusions.runtime import ledger, obstacles
from portable_fusions.spec import Unsupported

_MOST_TRACES = 4
_EARNS_A_TRACE = 1024  # calls that its traces have served
_MOST_MISSES, _RARELY = 64, 16  # after so many in a row, its traces are asked for one call in 16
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
        self._hopeless: set[Any] = set()  # the kinds of call for which a try has failed
        self._has_failed = False
        self._split: tuple[Callable[..., Any], tuple[Any, ...]] | None = None
        self._parts: list[Joint] = []

    def compiled(self) -> Iterator[Any]:
        """The graph of its latest trace, or else those of its parts."""
        own = [each.compiled for each in self._tracer.traces[:1] if each.compiled]
        yield from own or (each for part in self._parts for each in part.compiled())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, is_heeded = self.function, True  # whether this call may use or prompt a trace
        if self._tracer.traces:
            self._misses += 1
            is_heeded = self._misses <= _MOST_MISSES or not self._misses % _RARELY
            try:
                if is_heeded and not obstacles.present():
                    with self._started(args, kwargs):
                        if trace := self._tracer.find(function, args, kwargs):
                            return self._run(trace, args, kwargs)
            except Declined:
                is_heeded = False
        if (split := self._split) and splitting.is_made_from(split[1], function):
            return split[0](*args, **kwargs)
        if not self._traces_left or (self._hopeless and _kind(args, kwargs) in self._hopeless):
            return function(*args, **kwargs)
        if is_heeded:
            is_due = self._is_urgent or (self._is_due and self._pace.waits_for_host())
            self._is_urgent = self._is_due = False
            if is_due and not _is_awaited.get() and not obstacles.present():
                return self._join(args, kwargs)
        token = _is_awaited.set(_is_awaited.get() or not self._has_failed)
        try:
            is_timed = is_heeded and self._pace.is_due()
            return self._timed(args, kwargs) if is_timed else function(*args, **kwargs)
        finally:
            _is_awaited.reset(token)

    def _started(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        """Around the guards. A branch would have to wait for the graph that has started."""
        for latest in self._tracer.traces[:1]:
            is_ours = latest.compiled and latest.compiled.replays is self._group.replays
            if is_ours and not latest.branches and (ahead := latest.compiled.replayer.lookahead):  # type: ignore[union-attr]
                return ahead.start(given_to(args, kwargs))  # type: ignore[no-any-return]
        return contextlib.nullcontext()

    def _run(self, trace: Any, args: Any, kwargs: Any) -> Any:
        """Raises :class:`Declined` if the blocks are to take this call."""
        if not trace.is_trusted:
            raise Declined
        compiled, replays, name = trace.compiled, self._group.replays, self._group.name
        if compiled.replays is not replays:
            replayer = replays(compiled, name)
            inputs = trace.inputs(self.function, args, kwargs)
            if reason := replayer.stand_for_blocks(inputs, compiled.calls_made):
                costs.log.info("%s is not joined: %s", name, reason)
                self._give_up(args, kwargs, trace)
                raise Declined
            compiled.replayer, compiled.replays = replayer, replays
        result = trace.run(self.function, args, kwargs)
        self._misses, self._served = 0, self._served + 1
        if not self._served % _EARNS_A_TRACE:
            self._traces_left = min(self._traces_left + 1, _MOST_TRACES)
        return result

    def _give_up(self, args: Any, kwargs: Any, trace: Any = None) -> None:
        """On calls of this kind, for which another trace would fare no better."""
        self._tracer.traces = tuple(each for each in self._tracer.traces if each is not trace)
        self._hopeless.add(_kind(args, kwargs))
        self._has_failed = True

    def _timed(self, args: Any, kwargs: Any) -> Any:
        where = replaying_device(given_to(args, kwargs))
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
        except TraceError as error:
            self._has_failed = True
            is_passing = cursor.culprit or str(error).startswith(DOUBTFUL)  # a hook, or bad input
            if not (is_passing or self._split_at(cursor.places())):
                self._give_up(args, kwargs)
        except Unsupported:
            pass
        if trace is None:
            return self(*args, **kwargs)
        if trace.fault or not trace.compiled or trace.compiled.calls_made < FEWEST_REPLAYED:
            self._give_up(args, kwargs, trace)
            return function(*args, **kwargs)
        try:
            with ledger.suspended():  # its blocks are fused, so a failure is no fallback
                return self._tracer.check(trace, function, args, kwargs)
        finally:
            self._pace = Pace(_SLACK)
            if trace.fault:
                self._give_up(args, kwargs, trace)
            elif not trace.is_trusted:  # the call has raised
                self._tracer.traces = tuple(x for x in self._tracer.traces if x is not trace)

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

        wrapped, whose = getattr(function, "__wrapped__", None), splitting.whose(function)
        is_decorator = isinstance(wrapped, types.FunctionType)
        inner = part(wrapped, places[: places.index(own[0])]) if is_decorator else None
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


def _kind(args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    return *kwargs, *[x if type(x) is bool else type(x) for x in (*args, *kwargs.values())]


def _has_cache(result: Any) -> bool:
    """A call that makes one could be traced, but never replayed."""
    parts = dict.values(result) if isinstance(result, dict) else result
    return isinstance(result, dict | tuple) and bool(steps.caches_among(parts))
