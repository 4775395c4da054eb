"""Keeps the traces of one function, decides when another is made, and runs a call by one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from portable_fusions import backends, device
from portable_fusions.capture import audit
from portable_fusions.kernels import launcher, threads
from portable_fusions.runtime import ledger
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.spec import Decision, Unsupported

if TYPE_CHECKING:  # it imports Dynamo
    from portable_fusions.capture.graphs import Compiled
    from portable_fusions.capture.traces import Trace

_CAPTURING = "not traced before graph capture: make one call outside it first"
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


class Tracer:
    """A ``context`` stands for code that Dynamo's guards do not cover.

    ``untraceable`` has the reason for each that could get no trace. A ``call`` is a function, its
    arguments and its keywords. For a block, the caller looks for hooks.
    """

    def __init__(self, name: str, *, is_block: bool = False) -> None:
        self.name, self._is_block = name, is_block
        self.untraceable: dict[Hashable, str] = {}
        self._entries: dict[Hashable, _Traces] = {}
        self._latest: Compiled | None = None

    def outcome(self) -> Outcome | None:
        """Of the latest trace."""
        return self._latest.outcome() if self._latest else None

    def run(self, context: Hashable, *call: Any) -> Any:
        """By a trusted trace. The first call that fits a new one runs its own code, to check it."""
        trace = self._find(context, *call)
        if trace and trace.is_trusted:
            return trace.run(*call)
        try:
            return self._run_untrusted(context, trace, call)
        finally:
            threads.finish()

    def _run_untrusted(self, context: Hashable, trace: Trace | None, call: Any) -> Any:
        function, args, kwargs = call
        is_lasting = False
        try:
            trace = trace or self.find_or_trace(context, *call)
            is_capturing = any(each.is_capturing() for each in trace.devices)
            reason = trace.fault or (_CAPTURING if is_capturing else None)
        except (TraceError, Unsupported) as refusal:
            reason, is_lasting = str(refusal), isinstance(refusal, TraceError)
        if reason or not trace:
            # Bad arguments fail in Dynamo too. Give up on tracing only if eager can take them.
            result = self.fall_back(str(reason), *call)
            if is_lasting:
                self._give_up(context, str(reason))
            return result
        with ledger.suspended():  # its own code gives this call's result, which is no fallback
            notes = audit.Notes(lambda: function(*args, **kwargs))
        trace.check(notes, *call)
        if trace.fault:
            ledger.record(self.name, Decision(None, trace.fault))
        return notes.result

    def fall_back(self, reason: str, function: Any, args: Any, kwargs: Any) -> Any:
        ledger.record(self.name, Decision(None, reason))
        return function(*args, **kwargs)

    def _find(self, context: Hashable, *call: Any) -> Trace | None:
        traces = self._entries.get(context)
        for trace in traces.all if traces else ():
            if trace.fits(*call):
                return trace
        return None

    def _refusal(self, context: Hashable, devices: set[device.Device]) -> str | None:
        """Why no more traces are made. Those that exist still run."""
        if reason := backends.refusal_of_all(devices):
            return reason
        if any(each.is_capturing() for each in devices):
            return _CAPTURING
        if context in self._entries:
            return self._entries[context].refusal()
        is_full = len(self._entries) + len(self.untraceable) >= _MOST_CONTEXTS
        return self.untraceable.get(
            context, "the code inside it keeps changing" if is_full else None
        )

    def find_or_trace(self, context: Hashable, *call: Any) -> Trace:
        """Raises :class:`TraceError`, or :class:`Unsupported` if a later call may get one."""
        if found := self._find(context, *call):
            return found
        devices = device.of_tensors([*call[1], *call[2].values()])
        if reason := self._refusal(context, devices):
            raise Unsupported(reason)
        for each in devices:
            if not backends.refusal(each):
                launcher.start_toolchain(each, backends.for_device(each).target)
        try:
            from portable_fusions.capture.traces import Trace
            from portable_fusions.compat import dynamo
        except (ImportError, AttributeError) as error:
            raise TraceError(f"this torch's Dynamo is not supported yet ({error})") from None

        stance = dynamo.stance()
        traces = self._entries.setdefault(context, _Traces(dynamo.Shapes()))
        if stance == "fail_on_recompile":
            raise RuntimeError(
                f"portable_fusions: {self.name} needs a new trace, and torch.compile's stance "
                "is 'fail_on_recompile'. Warm it up with such a call first"
            )
        if stance in ("force_eager", "eager_on_recompile"):
            raise Unsupported(f"torch.compile is switched off ({stance})")
        with dynamo.compiling:
            if found := self._find(context, *call):  # another thread has just made it
                return found
            try:
                trace = Trace(traces.shapes, *call, is_block=self._is_block)
            except Unsupported as refusal:
                raise TraceError(str(refusal)) from None
            traces.all = trace, *(each for each in traces.all if not each.is_dead())
            self._latest = self._latest if trace.fault else trace.compiled
        if trace.compiled:
            trace.compiled.compile_ahead()
        if not trace.fits(*call):
            raise Unsupported("a setting changed while it was traced")
        return trace

    def _give_up(self, context: Hashable, reason: str) -> None:
        traces = self._entries.get(context)
        if traces is not None and traces.all:
            traces.failure = reason
        else:
            self._entries.pop(context, None)
            self.untraceable[context] = reason
