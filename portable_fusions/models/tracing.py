"""Traces one class of block with Dynamo, and runs the rewritten graphs."""

from __future__ import annotations

import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from portable_fusions import compat, rewrite
from portable_fusions.ledger import Ledger

NOT_TRACED = object()
_serial = itertools.count()


class TraceError(Exception):
    """Dynamo gave up on a call. Nothing has run, so the original code can."""


class _GraphError(Exception):
    """Carries an error raised by a running graph past the handler for errors in tracing."""


def _enter(block: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # With no trace to use, Dynamo runs this frame as it is, but the frames below would then pick
    # up whatever the user has compiled for them. Leave, and let the caller run the original.
    if not torch.compiler.is_dynamo_compiling():
        return NOT_TRACED
    return type(block).forward(block, *args, **kwargs)


class Tracer:
    """The traces and the counts shared by one model's blocks of one class."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.ledger: Ledger = Counter()
        self.outcome: rewrite.Outcome | None = None  # of the latest trace
        self.failure: str | None = None  # once set, existing traces still run but none is made
        # Dynamo files traces, their limit and what it learns of shapes under the code object.
        # With its own, a tracer shares none of that with other models or the user's compiles.
        code = _enter.__code__.replace(co_name=f"{name}_{next(_serial)}")
        self._entry = types.FunctionType(code, _enter.__globals__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tracer:
        return Tracer(self.name)

    @functools.cached_property
    def _replay(self) -> Callable[..., Any]:
        return compat.without_tracing(self._entry)

    @functools.cached_property
    def _trace(self) -> Callable[..., Any]:
        return torch.compile(self._entry, backend=self._backend, fullgraph=True)

    def replay(self, block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """Run a trace that fits this call. Returns ``NOT_TRACED`` if there is none."""
        return NOT_TRACED if self.outcome is None else _call(self._replay, block, args, kwargs)

    def trace(self, block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """Trace this call and run it. Raises :class:`TraceError` if Dynamo cannot."""
        result = _call(lambda *call: self._trace(*call), block, args, kwargs)
        if result is NOT_TRACED:
            raise TraceError("torch.compile is disabled")
        return result

    def _backend(self, module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        self.outcome = rewrite.rewrite(module)

        def run(*args: Any) -> Any:
            try:
                return module.forward(*args)
            except Exception as error:
                raise _GraphError(error) from None

        return run


def _call(function: Callable[..., Any], *call: Any) -> Any:
    try:
        return function(*call)
    except _GraphError as carrier:
        raise carrier.args[0] from None
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise TraceError(f"{type(error).__name__}: {first_line}") from error
