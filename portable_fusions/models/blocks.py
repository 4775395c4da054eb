"""A diffusion model's blocks: the rewritten graph where that is safe, else the original code."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from portable_fusions import backends, device, dispatch, ledger, stock
from portable_fusions.compat import module_state
from portable_fusions.device import Device
from portable_fusions.kernels import threads
from portable_fusions.models import audit, parts
from portable_fusions.models.forwards import Forward, comes_from, hooks_in, needs_gradients
from portable_fusions.models.tracing import TraceError, Tracer
from portable_fusions.rewrite import lookahead
from portable_fusions.spec import Decision, Unsupported

if TYPE_CHECKING:  # it imports Dynamo
    from portable_fusions.models.traces import Trace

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
        forwards, suspects = module_state.survey(self._block)
        context = (_attention_backend(), stock.eager().replaced, *forwards)
        if reason := needs_gradients(self._block, values) or self._in_parts(context, suspects):
            return self._fall_back(reason)
        try:
            return self._run_traced(context, first, where)
        finally:
            threads.finish()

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
        trace = tracer.find(context, *call)
        if trace and trace.is_trusted:
            return trace.run(*call)
        reason = trace.fault if trace else tracer.refusal(context)
        if reason or where.is_capturing():
            return self._fall_back(reason or _CAPTURING)

        is_lasting = False
        try:
            trace = trace or self._trace(context, call, first, where)
            reason = trace.fault
        except (TraceError, Unsupported) as refusal:
            reason, is_lasting = str(refusal), isinstance(refusal, TraceError)
        if trace and not reason:
            return self._check(trace, call)
        # Bad arguments fail in Dynamo too. Give up on tracing only if eager can take them.
        result = self._fall_back(str(reason))
        if is_lasting:
            tracer.give_up(context, str(reason))
        return result

    def _trace(self, context: Hashable, call: Any, first: torch.Tensor, where: Device) -> Trace:
        lookahead.start_toolchain(where)
        if not self._tracer.has_begun(context):
            lookahead.expect_norms(self._block, first, where)
        return self._tracer.trace(context, *call)

    def _check(self, trace: Trace, call: Any) -> Any:
        """The block's own code gives this call's result, which is no fallback."""
        with ledger.suspended():
            notes = audit.Notes(self._original)
        trace.check(notes, *call)
        if trace.fault:
            ledger.record(self._tracer.name, Decision(None, trace.fault))
        return notes.result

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
