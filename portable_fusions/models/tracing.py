"""Traces one class of block with Dynamo, and runs the rewritten graphs."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from portable_fusions import compat, rewrite
from portable_fusions.models.forwards import Group
from portable_fusions.spec import first_line

NOT_TRACED = object()
_MOST_CONTEXTS = 16
_TRACES_PER_RECOMPILE = 4  # each state of a model's adapters takes two, for one size and for any
_tracing = threading.RLock()  # that limit is the whole process's
_serial = itertools.count()


class TraceError(Exception):
    """Dynamo gave up on a call. Nothing has run, so the original code can."""


class Untrusted(Exception):
    """A call fits a graph that has not passed its audit. Nothing has run."""

    def __init__(self, graph: Graph, inputs: tuple[Any, ...]) -> None:
        self.graph = graph
        self.inputs = inputs


class _GraphError(Exception):
    """Carries an error raised by a running graph past the handler for errors in tracing."""


class Graph:
    """A rewritten graph. ``fault`` is why it may never run."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module = module
        self.trusted = False
        self.fault: str | None = None


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # With no trace to use, Dynamo runs this frame as it is, but the frames below would then pick
    # up whatever the user has compiled for them. Leave, and let the caller run the original.
    if not torch.compiler.is_dynamo_compiling():
        return NOT_TRACED
    return forward(*args, **kwargs)


class Tracer(Group):
    """The traces and the counts shared by one model's blocks of one class and design.

    A ``context`` stands for state that changes what a block does but that Dynamo does not guard.
    Each has traces of its own. ``untraceable`` has the reason for each that could get none.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.untraceable: dict[Hashable, str] = {}
        self.in_parts: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # see `parts`
        self._entries: dict[Hashable, _Traces] = {}

    def replay(self, context: Hashable, *call: Any) -> Any:
        """Run a trace that fits this call. Returns ``NOT_TRACED`` if there is none."""
        traces = self._entries.get(context)
        return NOT_TRACED if traces is None else _sorting_errors(traces.replay, *call)

    def trace(self, context: Hashable, *call: Any) -> Any:
        """Trace this call and run it. Returns ``NOT_TRACED`` while Dynamo is switched off."""
        with _tracing, compat.recompile_limit_times(_TRACES_PER_RECOMPILE):
            if context not in self._entries:
                self._entries[context] = _sorting_errors(_Traces, self)
            return _sorting_errors(self._entries[context].trace, *call)

    def has_begun(self, context: Hashable) -> bool:
        """Whether a trace has been asked for, even if Dynamo is switched off."""
        return context in self._entries

    def refusal(self, context: Hashable) -> str | None:
        """Why no more traces are made. Those that exist still run."""
        if context in self._entries:
            return self._entries[context].failure
        is_full = len(self._entries) + len(self.untraceable) >= _MOST_CONTEXTS
        return "the code inside the block keeps changing" if is_full else None

    def give_up(self, context: Hashable, reason: str) -> None:
        traces = self._entries.get(context)
        if traces is not None and traces.count:
            traces.failure = reason
        else:
            self._entries.pop(context, None)
            self.untraceable[context] = reason


class _Traces:
    """Those of one context."""

    def __init__(self, tracer: Tracer) -> None:
        self.count = 0
        self.failure: str | None = None
        self._tracer = tracer
        function = compat.with_own_traces(_enter, f"{tracer.name}_{next(_serial)}")
        self.trace = torch.compile(function, backend=self._backend, fullgraph=True)
        self.replay = compat.without_tracing(function)

    def _backend(self, module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        self._tracer.outcome = outcome = rewrite.rewrite(module)
        self.count += 1
        graph = Graph(module)
        graph.fault = outcome.refusal

        def run(*inputs: Any) -> Any:
            if not graph.trusted:
                raise Untrusted(graph, inputs)
            try:
                return module.forward(*inputs)
            except Exception as error:
                raise _GraphError(error) from None

        return run


def _sorting_errors(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Untrusted:
        raise
    except _GraphError as carrier:
        raise carrier.args[0] from None
    except Exception as error:
        raise TraceError(f"{type(error).__name__}: {first_line(error)}") from error
