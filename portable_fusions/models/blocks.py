"""A diffusion model's blocks: the rewritten graph where that is safe, else the original code."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from portable_fusions import backends, compat, device, dispatch, ledger
from portable_fusions.device import Device
from portable_fusions.models import audit, parts
from portable_fusions.models.forwards import Forward, comes_from, hooks_in, needs_gradients
from portable_fusions.models.tracing import NOT_TRACED, Graph, TraceError, Tracer, Untrusted
from portable_fusions.rewrite import lookahead
from portable_fusions.spec import Decision, Unsupported

_CAPTURING = "not traced before graph capture: make one call outside it first"


def _block_names(model: torch.nn.Module) -> Iterable[str]:
    if names := getattr(model, "_repeated_blocks", None):
        return names  # type: ignore[no-any-return]
    # Some of diffusers' transformers, SD3 among them, name their blocks only for device maps.
    if comes_from(model, "diffusers.models.transformers."):
        return [n for n in getattr(model, "_no_split_modules", None) or () if n.endswith("Block")]
    return ()


def repeated_blocks(modules: Iterable[torch.nn.Module]) -> Iterator[torch.nn.Module]:
    """The blocks that any of these modules names as its own."""
    for owner in modules:
        if names := set(_block_names(owner)):
            for module in owner.modules():
                if any(kind.__name__ in names for kind in type(module).__mro__):
                    yield module


class BlockForward(Forward):
    __slots__ = ()

    def run(self, module: torch.nn.Module, group: Tracer, args: Any, kwargs: Any) -> Any:
        return BlockCall(group, module, args, kwargs).run()


class BlockCall:
    def __init__(self, tracer: Tracer, block: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._tracer, self._block, self._args, self._kwargs = tracer, block, args, kwargs

    def run(self) -> Any:
        values = (*self._args, *self._kwargs.values())
        for first in values:
            if isinstance(first, torch.Tensor):
                break
        else:
            return self._fall_back("it was given no tensor")
        where = device.of(first.device)
        if reason := dispatch.obstacle() or backends.refusal(where):
            return self._fall_back(reason)
        forwards, suspects = compat.survey(self._block)
        context = (_attention_backend(), *forwards)  # which some versions of Dynamo do not guard
        if reason := needs_gradients(self._block, values) or self._in_parts(context, suspects):
            return self._fall_back(reason)
        try:
            return self._run_traced(context, first, where)
        finally:
            lookahead.finish()

    def _in_parts(self, context: Hashable, suspects: list[torch.nn.Module]) -> str | None:
        """Why the block cannot be traced whole. For as long as that holds, its parts are fused."""
        others = suspects and [each for each in suspects if not parts.has_only_our_forward(each)]
        untraceable = self._tracer.untraceable
        if reason := hooks_in(others) or (untraceable and untraceable.get(context)):
            parts.patch(self._block, self._tracer, BlockForward)
            return f"{reason}, so only the modules inside it are fused, one by one"
        if len(others) < len(suspects):
            parts.unpatch(self._block)
        return None

    def _run_traced(self, context: Hashable, first: torch.Tensor, where: Device) -> Any:
        forward = type(self._block).forward  # looked up outside the trace: see Forward
        tracer, call = self._tracer, (forward, (self._block, *self._args), self._kwargs)
        untrusted = failure = None
        try:
            result = tracer.replay(context, *call)
            if result is NOT_TRACED and not tracer.refusal(context) and not where.is_capturing():
                lookahead.start_toolchain(where)
                if not tracer.has_begun(context):
                    lookahead.expect_norms(self._block, first, where)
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
            tracer.give_up(context, failure)
        elif result is NOT_TRACED:
            passing = _CAPTURING if where.is_capturing() else "torch.compile is switched off"
            result = self._fall_back(tracer.refusal(context) or passing)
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


def _attention_backend() -> Hashable:
    """What ``diffusers.attention_backend`` has set."""
    attention = sys.modules.get("diffusers.models.attention_dispatch")
    registry = getattr(attention, "_AttentionBackendRegistry", None)
    return getattr(registry, "_active_backend", None)
