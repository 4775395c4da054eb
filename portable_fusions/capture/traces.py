"""One trace of a function: its guards, its compiled graph, and whether it may run.

Import it late, since it imports Dynamo.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from portable_fusions import backends, device
from portable_fusions.capture import audit, trust
from portable_fusions.capture.graphs import Compiled
from portable_fusions.capture.shortcut import Shortcut
from portable_fusions.compat import dynamo, fidelity, traced_value
from portable_fusions.compat.frames import Cursor
from portable_fusions.runtime.plans import Plan
from portable_fusions.spec import PLAIN, Unsupported, first_line
from portable_fusions.verify import stock

# Given the traced graph and its inputs, in place of running it.
_instead: ContextVar[Callable[[torch.fx.Graph, Sequence[Any]], Any] | None]
_instead = ContextVar("portable_fusions.instead", default=None)


class _Stopped(Exception):
    """Ends a call before its graph has run."""


class Trace:
    """Of ``function(*args, **kwargs)``. Raises :class:`Unsupported` if that has none.

    ``fault`` is why the calls that ``fit`` it must run their own code. Otherwise they may ``run``
    it, once it ``is_trusted``. Ask ``obstacles.present()`` before ``fits``, which relies on that.
    """

    def __init__(self, shapes: dynamo.Shapes, *call: Any, cursor: Cursor | None) -> None:
        self.compiled: Compiled | None = None
        self.fault: str | None = None if cursor else "it makes no tensor"
        self.is_trusted = False
        self.race: Any = None  # its owner's, while that times it
        self.devices: set[device.Device] = set()
        self.branches: list[Any] = []
        shortcut = Shortcut() if cursor and cursor.condition_of else None
        settler = functools.partial(shortcut.settler, args=call[1]) if shortcut else None
        try:
            backend = fidelity.faithful(
                functools.partial(self._backend, bool(cursor)), None, cursor
            )
            traced = dynamo.Translation(backend, shapes, *call, settler=settler)
        except Exception as error:
            raise Unsupported(_reason(error)) from None
        self.fits, self.run, self.is_dead = traced.fits, traced.run, traced.is_dead
        if shortcut:
            guards = functools.partial(shortcut.fits, traced)
            self.fits = functools.partial(_takes_branches, guards, self.branches)

    def _backend(
        self, is_modules: bool, module: torch.fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        graph, unwinding = module.graph, trust.secure(module.graph, stock.as_last_seen)
        self.devices, self.branches = device.of_tensors(inputs), fidelity.findings().branches
        self.fault = fidelity.findings().effect or _subclass_in(inputs)
        try:
            if self.fault is None:
                self.compiled = compiled = Compiled(module, is_modules=is_modules)
                idle = None if is_modules else "the compiler knows none of its ops"
                self.fault = None if compiled.has_stretches else self._obstacle(graph) or idle
        except Unsupported as refusal:
            self.fault = str(refusal)

        def run(*inputs: Any) -> Any:
            instead = _instead.get()
            return instead(graph, inputs) if instead else compiled.run(*inputs)

        return unwinding(run)

    def _obstacle(self, graph: torch.fx.Graph) -> str | None:
        """Why nothing would fuse, whatever the ops."""
        if reason := backends.refusal_of_all(self.devices):
            return reason
        if any(getattr(each, "grad_fn", None) for each in map(traced_value, graph.nodes)):
            return "gradients are needed: call it under torch.no_grad()"
        return None

    def compile_ahead(self) -> None:
        if self.compiled:
            self.compiled.compile_ahead()

    def _run_instead(self, instead: Callable[..., Any], *call: Any) -> Any:
        token = _instead.set(instead)
        try:
            return self.run(*call)
        finally:
            _instead.reset(token)

    def check(self, notes: audit.Notes, *call: Any, is_of_twins: bool) -> None:
        """Trust it or give it a fault, going by the notes of a call that fits."""
        walk = audit.Walk(notes)
        try:
            through = functools.partial(walk.through, skipped=fidelity.SWITCHES)
            walk.end(self._run_instead(through, *call), is_of_twins=is_of_twins)
        except Unsupported as difference:
            self.fault = str(difference)
        except Exception as error:  # such as a value that it reads from a tensor
            self.fault = (
                f"its trace cannot be checked ({type(error).__name__}: {first_line(error)})"
            )
        self.is_trusted = not self.fault

    def inputs(self, *call: Any) -> Sequence[Any]:
        """Those of its graph, for a call that fits. Nothing of the function's own is run."""

        def stop(graph: torch.fx.Graph, inputs: Sequence[Any]) -> None:
            raise _Stopped(inputs)

        try:
            self._run_instead(stop, *call)
        except _Stopped as stopped:
            return stopped.args[0]  # type: ignore[no-any-return]
        raise Unsupported("it makes no tensor")

    def plans(self, *call: Any) -> list[Plan]:
        """Those that such a call would follow."""
        if self.fault or self.compiled is None:
            raise Unsupported(self.fault)
        inputs = self.inputs(*call)
        try:
            return self.compiled.plans(inputs)
        except Exception as error:
            reason = "only a call can tell, as when it reads a tensor's value"
            raise Unsupported(f"{reason} ({first_line(error)})") from None


def _takes_branches(
    guards: Callable[..., bool], branches: list[Any], function: Any, args: Any, kwargs: Any
) -> bool:
    if not guards(function, args, kwargs):
        return False
    variables = {"function": function, "args": args, "kwargs": kwargs}
    return all(condition(variables) is truth for condition, truth in branches)


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, fidelity.Refusal):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, fidelity.Refusal):
        return cause.reason
    if first_line(error).startswith("Observed exception"):
        return "it raises an error"
    explained = re.search(r"Explanation: (.{1,160}?)( \(e\.g\.|\.\s|\n|$)", str(error))
    return f"tracing failed ({explained[1] if explained else first_line(error)})"


def _subclass_in(inputs: Sequence[Any]) -> str | None:
    """A quantized weight passes, like any other whose ops stay within this process."""
    for each in inputs:
        is_weight = isinstance(each, torch.nn.Parameter) and not hasattr(each, "device_mesh")
        if isinstance(each, torch.Tensor) and type(each) not in PLAIN and not is_weight:
            return "it uses a tensor subclass"
    return None
