"""One call of a patched block: the rewritten graph where that is safe, else the original code."""

from __future__ import annotations

import sys
import types
from collections.abc import Hashable
from typing import Any

import torch

from portable_fusions import backends, compat, device, dispatch, ledger
from portable_fusions.device import Device
from portable_fusions.models import audit
from portable_fusions.models.tracing import NOT_TRACED, Graph, TraceError, Tracer, Untrusted
from portable_fusions.rewrite import lookahead
from portable_fusions.spec import Decision, Unsupported

_CAPTURING = "not traced before graph capture: make one call outside it first"


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether the instance overrides its class's ``forward``, as offloading hooks do."""
    forward = module.__dict__.get("forward")
    # A removed hook leaves the class's own method behind, bound.
    return forward is not None and forward != types.MethodType(type(module).forward, module)


class BlockCall:
    def __init__(self, tracer: Tracer, block: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._tracer, self._block, self._args, self._kwargs = tracer, block, args, kwargs

    def run(self) -> Any:
        values = (*self._args, *self._kwargs.values())
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if not tensors:
            return self._fall_back("it was given no tensor")
        where = device.of(tensors[0].device)
        if reason := dispatch.obstacle() or backends.refusal(where):
            return self._fall_back(reason)
        inside = compat.descendants(self._block)
        if reason := _objection(self._block, inside, tensors):
            return self._fall_back(reason)
        try:
            return self._run_traced(_context(self._block, inside), where)
        finally:
            lookahead.finish()

    def _run_traced(self, context: Hashable, where: Device) -> Any:
        forward = type(self._block).forward  # looked up outside the trace: see BlockForward
        tracer, call = self._tracer, (forward, (self._block, *self._args), self._kwargs)
        untrusted = failure = None
        try:
            result = tracer.replay(context, *call)
            if result is NOT_TRACED and not tracer.failure and not where.is_capturing():
                lookahead.start_toolchain(where)
                result = tracer.trace(context, *call)
        except Untrusted as stop:
            untrusted = stop.graph, stop.inputs
        except TraceError as error:
            failure = f"tracing failed ({error})"

        if untrusted:
            return self._audit(*untrusted, where)
        if failure:
            # Bad arguments fail in Dynamo too. Give up on tracing only if eager can take them.
            result = self._fall_back(failure)
            tracer.failure = failure
        elif result is NOT_TRACED:
            passing = _CAPTURING if where.is_capturing() else "torch.compile is switched off"
            result = self._fall_back(tracer.failure or passing)
        return result

    def _audit(self, graph: Graph, inputs: Any, where: Device) -> Any:
        reason = graph.fault or (_CAPTURING if where.is_capturing() else None)
        if reason is None:
            try:
                rehearsed = audit.rehearse(graph.module, inputs, where)
            except Unsupported as refusal:
                reason = graph.fault = f"its trace cannot be checked: {refusal}"
            except RuntimeError as error:
                if not device.is_out_of_memory(error):
                    raise
                reason = "too little free memory to check its trace: it is retried later"
        if reason is not None:
            return self._fall_back(reason)
        result = self._original()
        if audit.agrees(rehearsed, result, (self._args, self._kwargs)):
            graph.trusted = True
        else:
            graph.fault = "its trace gives other bits than its own code"
            ledger.record(self._tracer.name, Decision(None, graph.fault))
        return result

    def _fall_back(self, reason: str) -> Any:
        ledger.record(self._tracer.name, Decision(None, reason))
        return self._original()

    def _original(self) -> Any:
        return type(self._block).forward(self._block, *self._args, **self._kwargs)


def _objection(
    block: torch.nn.Module, inside: list[torch.nn.Module], tensors: list[torch.Tensor]
) -> str | None:
    """What a trace would silently skip, and so must be looked for on every call."""
    if compat.has_global_forward_hooks():
        return "a global module hook is registered"
    replaced = [m for m in inside if "forward" in m.__dict__ and has_own_forward(m)]
    if found := compat.hooked(inside) or replaced:
        return f"a {type(found[0]).__name__} inside it has a hook or a forward of its own"
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, *block.parameters())):
        return "gradients are needed: call it under torch.no_grad()"
    return None


def _context(block: torch.nn.Module, inside: list[torch.nn.Module]) -> Hashable:
    """Class attributes, which some versions of Dynamo read without guarding them."""
    attention = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(attention, "_AttentionBackendRegistry", None)
    backend = getattr(registry, "_active_backend", None)  # set by diffusers.attention_backend
    return backend, type(block).forward, *[type(module).forward for module in inside]
