"""Traces one class of block with Dynamo, and runs the rewritten graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from portable_fusions import compat, rewrite
from portable_fusions.models.forwards import Group
from portable_fusions.spec import first_line

NOT_TRACED = object()
_MOST_CONTEXTS = 16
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
    Each has traces of its own.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.failure: str | None = None  # once set, existing traces still run but none is made
        self._entries: dict[Hashable, tuple[Callable[..., Any], Callable[..., Any]]] = {}

    def replay(self, context: Hashable, *call: Any) -> Any:
        """Run a trace that fits this call. Returns ``NOT_TRACED`` if there is none."""
        entry = self._entries.get(context)
        return NOT_TRACED if entry is None else _sorting_errors(entry[0], *call)

    def trace(self, context: Hashable, *call: Any) -> Any:
        """Trace this call and run it. Returns ``NOT_TRACED`` while Dynamo is switched off."""
        entry = self._entries.get(context)
        if entry is None:
            entry = self._entries.setdefault(context, _sorting_errors(self._new_entry))
        return _sorting_errors(entry[1], *call)

    def _new_entry(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if len(self._entries) >= _MOST_CONTEXTS:
            raise RuntimeError("the code inside the block keeps changing")
        function = compat.with_own_traces(_enter, f"{self.name}_{next(_serial)}")
        tracing = torch.compile(function, backend=self._backend, fullgraph=True)
        return compat.without_tracing(function), tracing

    def _backend(self, module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        self.outcome = rewrite.rewrite(module)
        graph = Graph(module)
        graph.fault = self.outcome.refusal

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
