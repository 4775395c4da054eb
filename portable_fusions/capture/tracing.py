"""Keeps the traces of one function, decides when another is made, and runs a call by one."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from portable_fusions import backends, costs, device
from portable_fusions.capture import audit
from portable_fusions.compat.frames import Cursor
from portable_fusions.kernels import launcher, threads
from portable_fusions.runtime import ledger
from portable_fusions.spec import Decision, Unsupported
from portable_fusions.verify import stock

if TYPE_CHECKING:  # it imports Dynamo
    from portable_fusions.capture.traces import Trace

_CAPTURING = "not traced before graph capture: make two calls outside it first"
_MOST_TRACES = 32
_MOST_FAULTS = 8  # a counter in the code would otherwise be traced at each of its values
_SHORTEST_PAUSE, _LONGEST_PAUSE = 8, 1024  # calls between two traces, past those limits


class TraceError(Exception):
    """A call has no trace. Nothing has run, so the original code can."""


def fall_back(name: str, reason: str, function: Any, args: Any, kwargs: Any) -> Any:
    threads.finish()
    ledger.record(name, Decision(None, reason))
    return function(*args, **kwargs)


def given_to(args: Any, kwargs: Any) -> list[Any]:
    """A call's arguments, with the members of its lists and dicts in their place."""
    found: list[Any] = []
    for each in (*args, *kwargs.values()):
        members = each.values() if type(each) is dict else each
        found += members if type(each) in (dict, list, tuple) else [each]
    return found


def _devices(args: Any, kwargs: Any) -> set[device.Device]:
    given = given_to(args, kwargs)
    modules = (each for each in given if isinstance(each, torch.nn.Module))
    return device.of_tensors(given) or device.of_tensors(
        next(itertools.chain(each.parameters(), each.buffers()), None) for each in modules
    )


class Tracer:
    """A ``call`` is a function, its arguments and its keywords.

    ``traces`` are in the order of their last use.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.traces: tuple[Trace, ...] = ()
        self._shapes: Any = None
        self._in_vain = 0  # traces since a call has found one
        self._failures: dict[Hashable, str] = {}  # by the functions of torch's that are replaced
        self._pause, self._calls_left = _SHORTEST_PAUSE, _SHORTEST_PAUSE

    def run(self, *call: Any) -> Any:
        """By a trusted trace. The first call that fits a new one runs its own code, to check it."""
        trace = self.find(*call)
        if trace and trace.is_trusted:
            return trace.run(*call)
        try:
            trace = trace or self.find_or_trace(*call)
        except (TraceError, Unsupported) as refusal:
            reason, is_lasting = str(refusal), isinstance(refusal, TraceError)
        else:
            return self.check(trace, *call)
        # Bad arguments fail in Dynamo too. Give up on tracing only if eager can take them.
        result = fall_back(self.name, reason, *call)
        if is_lasting:
            self._failures[stock.eager().replaced] = reason
        return result

    def check(self, trace: Trace, function: Any, args: Any, kwargs: Any, twins: Any = None) -> Any:
        """Run the function's own code, for an untrusted trace. That may take ``twins`` for args."""
        is_capturing = any(each.is_capturing() for each in trace.devices)
        if reason := trace.fault or (_CAPTURING if is_capturing else None):
            return fall_back(self.name, reason, function, args, kwargs)
        try:
            trace.compile_ahead()
            with ledger.suspended():  # its own code gives this call's result, which is no fallback
                notes = audit.Notes(lambda: function(*args, **kwargs))
            with costs.spent("checks", f"the trace of {self.name}") as verdict:
                trace.check(notes, function, twins or args, kwargs, is_of_twins=bool(twins))
                verdict.append(trace.fault or "trusted")
        finally:
            threads.finish()
        if trace.fault:
            ledger.record(self.name, Decision(None, trace.fault))
        return notes.result

    def find(self, *call: Any) -> Trace | None:
        traces = self.traces
        for trace in traces:
            if trace.fits(*call):
                self._in_vain = 0
                if trace is not traces[0]:
                    self.traces = trace, *(each for each in self.traces if each is not trace)
                return trace
        return None

    def _refusal(self, devices: set[device.Device]) -> str | None:
        """Why no trace is made now. Those that exist still run."""
        if reason := backends.refusal_of_all(devices):
            return reason
        if any(each.is_capturing() for each in devices):
            return _CAPTURING
        if reason := self._failures.get(stock.eager().replaced):
            return reason
        living = [each for each in self.traces if not each.is_dead()]
        faults = [each.fault for each in living if each.fault]
        if max(len(living), self._in_vain) < _MOST_TRACES and len(faults) < _MOST_FAULTS:
            return None
        self._calls_left -= 1
        if self._calls_left < 0:
            self._calls_left = self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            return None
        is_faulty = len(faults) >= _MOST_FAULTS
        return (
            faults[0] if is_faulty else f"none of its {_MOST_TRACES} traces fits: one is due later"
        )

    def find_or_trace(self, *call: Any, cursor: Cursor | None = None) -> Trace:
        """Raises :class:`TraceError`, or :class:`Unsupported` if a later call may get one.

        With a ``cursor`` the function is a module's, and can be split where its trace fails.
        """
        if found := self.find(*call):
            return found
        devices = _devices(*call[1:])
        if reason := self._refusal(devices):
            raise Unsupported(reason)
        for each in devices:
            if not backends.refusal(each):
                launcher.start_toolchain(each, backends.for_device(each).target)
        try:
            from portable_fusions.capture.traces import Trace
            from portable_fusions.compat import dynamo
        except (ImportError, AttributeError) as error:
            raise TraceError(f"this torch's Dynamo is not supported yet ({error})") from None

        if (stance := dynamo.stance()) == "fail_on_recompile":
            raise RuntimeError(
                f"portable_fusions: {self.name} needs a new trace, and torch.compile's stance "
                "is 'fail_on_recompile'. Warm it up with such a call first"
            )
        if stance in ("force_eager", "eager_on_recompile"):
            raise Unsupported(f"torch.compile is switched off ({stance})")
        with dynamo.compiling:
            if found := self.find(*call):  # another thread has just made it
                return found
            self._shapes = self._shapes or dynamo.Shapes()
            with costs.spent("traces", self.name) as result:
                try:
                    trace = Trace(self._shapes, *call, cursor=cursor)
                except Unsupported as refusal:
                    result.append(str(refusal))
                    raise TraceError(str(refusal)) from None
            living = [each for each in self.traces if not each.is_dead()]
            self.traces = trace, *living[: _MOST_TRACES - 1]
            self._in_vain += 1
        if not trace.fits(*call):
            raise Unsupported("a setting changed while it was traced")
        return trace
