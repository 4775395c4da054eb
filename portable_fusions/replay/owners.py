"""Replays all of an owner's blocks as one graph, where its own loop can be traced too.

Such a trace takes as long as one for each block. So it is made only if the GPU still waits for the
host while the blocks are replayed one by one, and they serve each call that it does not fit.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from portable_fusions import device
from portable_fusions.capture.tracing import TraceError, Tracer, given_to
from portable_fusions.compat.frames import Cursor
from portable_fusions.regions.forwards import needs_gradients
from portable_fusions.regions.pieces import objection
from portable_fusions.regions.roots import Root, RootForward
from portable_fusions.regions.waiting import Pace
from portable_fusions.runtime import ledger, modes, obstacles
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.spec import Unsupported

_MOST_TRACES = 4
_MOST_MISSES = 64  # calls in a row that fit no trace, after which none is asked again


class Owner(Root):
    """``by_blocks`` times calls that fit no trace. It ``is_due`` after one that replayed graphs."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tracer, self.by_blocks = Tracer(name), Pace()
        self.traces_left, self.misses, self.is_due = _MOST_TRACES, 0, False

    def summary(self) -> Outcome | None:
        found = (each.compiled.outcome() for each in self.tracer.traces if each.compiled)
        return next((Outcome(each.chains, each.unmatched) for each in found), None)

    def drop(self, trace: Any) -> None:
        """The blocks take its calls back."""
        self.tracer.traces = tuple(each for each in self.tracer.traces if each is not trace)


class OwnerForward(RootForward):
    __slots__ = ()

    def compute(self, module: torch.nn.Module, group: Owner, args: Any, kwargs: Any) -> Any:
        function, given, values = type(module).forward, (module, *args), given_to(args, kwargs)
        # Strict mode would raise for a step of the loop's own that is refused a kernel.
        is_open = group.replays and (group.traces_left or group.tracer.traces)
        is_open = is_open and not modes.current().strict
        if not is_open or obstacles.present() or needs_gradients(module, values):
            return function(*given, **kwargs)
        latest = group.tracer.traces[0].compiled if group.tracer.traces else None
        replayer = latest and latest.replays is group.replays and latest.replayer
        with replayer.lookahead.start(values) if replayer else contextlib.nullcontext():
            trace = group.tracer.find(function, given, kwargs)
            if trace and trace.is_trusted and trace.compiled:
                if trace.compiled.replays is not group.replays:
                    trace.compiled.replay_by(group.replays, group.name)
                if not trace.compiled.replayer.note:
                    group.misses = 0
                    return trace.run(function, given, kwargs)
                group.drop(trace)
        return _without_trace(group, function, given, kwargs)


def _without_trace(group: Owner, function: Any, args: Any, kwargs: Any) -> Any:
    group.misses += 1
    if group.misses > _MOST_MISSES:
        group.tracer.traces = ()
    is_due, group.is_due = group.is_due, False
    if (
        is_due
        and group.by_blocks.waits_for_host()
        and (trace := _traced(group, function, args, kwargs))
    ):
        with ledger.suspended():  # its blocks are fused, so a failure is no fallback
            result = group.tracer.check(trace, function, args, kwargs)
        if trace.fault:
            group.drop(trace)
        return result
    is_timed = group.traces_left and group.by_blocks.is_due()
    places = device.of_tensors(given_to(args, kwargs)) if is_timed else ()
    where = next((each for each in places if each.has_graphs and not each.is_capturing()), None)
    if where is None:
        return function(*args, **kwargs)
    before = group.replays.count
    result = group.by_blocks.timed(where, lambda: function(*args, **kwargs))
    group.is_due = group.replays.count > before + 1
    return result


def _traced(group: Owner, *call: Any) -> Any:
    from portable_fusions.compat import dynamo

    if dynamo.stance() != "default":
        return None
    group.traces_left, group.misses = group.traces_left - 1, 0
    with contextlib.suppress(TraceError, Unsupported):
        return group.tracer.find_or_trace(*call, cursor=Cursor(objection, ()))
    return None
