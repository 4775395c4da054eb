"""Keeps the traces of one class of block, and decides when another is made."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from portable_fusions.models.forwards import Group
from portable_fusions.spec import Unsupported

if TYPE_CHECKING:  # it imports Dynamo
    from portable_fusions.models.traces import Trace

_MOST_CONTEXTS = 16
_MOST_TRACES = 32  # each state of a model's adapters takes two, for one size and for any
_MOST_FAULTS = 8  # a counter in the block would otherwise be traced at each of its values


class TraceError(Exception):
    """A call has no trace. Nothing has run, so the original code can."""


class _Traces:
    """Those of one context, the newest first. ``failure`` is why no more are made."""

    def __init__(self, shapes: Any) -> None:
        self.shapes = shapes
        self.all: tuple[Trace, ...] = ()
        self.failure: str | None = None

    def refusal(self) -> str | None:
        faults = [trace.fault for trace in self.all if trace.fault]
        if len(faults) >= _MOST_FAULTS:
            return faults[0]
        is_full = sum(not trace.is_dead() for trace in self.all) >= _MOST_TRACES
        return f"it has had {_MOST_TRACES} traces, and none fits" if is_full else self.failure


class Tracer(Group):
    """The traces and the counts shared by one model's blocks of one class and design.

    A ``context`` stands for the code inside a block. ``untraceable`` has the reason for each that
    could get no trace. A ``call`` is a function, its arguments and its keywords.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.untraceable: dict[Hashable, str] = {}
        self.in_parts: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # see `parts`
        self._entries: dict[Hashable, _Traces] = {}

    def find(self, context: Hashable, *call: Any) -> Trace | None:
        traces = self._entries.get(context)
        for trace in traces.all if traces else ():
            if trace.fits(*call):
                return trace
        return None

    def has_begun(self, context: Hashable) -> bool:
        return context in self._entries

    def refusal(self, context: Hashable) -> str | None:
        """Why no more traces are made. Those that exist still run."""
        if context in self._entries:
            return self._entries[context].refusal()
        is_full = len(self._entries) + len(self.untraceable) >= _MOST_CONTEXTS
        return "the code inside the block keeps changing" if is_full else None

    def trace(self, context: Hashable, *call: Any) -> Trace:
        """Raises :class:`Unsupported` where a later call may well get one."""
        try:
            from portable_fusions.compat import dynamo
            from portable_fusions.models.traces import Trace
        except (ImportError, AttributeError) as error:
            raise TraceError(f"this torch's Dynamo is not supported yet ({error})") from None

        stance = dynamo.stance()
        traces = self._entries.setdefault(context, _Traces(dynamo.Shapes()))
        if stance == "fail_on_recompile":
            raise RuntimeError(
                f"portable_fusions: a {self.name} needs a new trace, and torch.compile's stance "
                "is 'fail_on_recompile'. Warm the model up with such a call first"
            )
        if stance in ("force_eager", "eager_on_recompile"):
            raise Unsupported(f"torch.compile is switched off ({stance})")
        with dynamo.compiling:
            if found := self.find(context, *call):  # another thread has just made it
                return found
            try:
                trace = Trace(traces.shapes, *call)
            except Unsupported as refusal:
                raise TraceError(str(refusal)) from None
            traces.all = trace, *(each for each in traces.all if not each.is_dead())
            self.outcome = self.outcome if trace.fault else trace.outcome
        if not trace.fits(*call):
            raise Unsupported("a setting changed while it was traced")
        return trace

    def give_up(self, context: Hashable, reason: str) -> None:
        traces = self._entries.get(context)
        if traces is not None and traces.all:
            traces.failure = reason
        else:
            self._entries.pop(context, None)
            self.untraceable[context] = reason
