"""The ``forward`` of a patched block: the rewritten graph where that is safe, else the original."""

from __future__ import annotations

import copy
import inspect
import types
import weakref
from typing import Any

import torch

from portable_fusions import backends, compat, device, dispatch, ledger
from portable_fusions.models.tracing import NOT_TRACED, TraceError, Tracer
from portable_fusions.spec import Decision

# Kept beside the blocks, since a hook library may bury our forward under its own.
forwards: weakref.WeakKeyDictionary[torch.nn.Module, BlockForward] = weakref.WeakKeyDictionary()


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether the instance overrides its class's ``forward``, as offloading hooks do."""
    forward = module.__dict__.get("forward")
    # A removed hook leaves the class's own method behind, bound.
    return forward is not None and forward != types.MethodType(type(module).forward, module)


class BlockForward:
    """Stands in a block's ``__dict__`` as ``forward``. Without a tracer it only passes calls on."""

    def __init__(self, block: torch.nn.Module, tracer: Tracer | None) -> None:
        self._block = weakref.ref(block)  # so that `del model` frees its memory at once
        self.tracer = tracer
        self.installed = False
        forwards[block] = self

    @property
    def __signature__(self) -> inspect.Signature:
        block: Any = self._block()
        return inspect.signature(types.MethodType(type(block).forward, block))

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockForward:
        twin = BlockForward(*copy.deepcopy((self._block(), self.tracer), memo))  # type: ignore[arg-type]
        twin.installed = self.installed
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the class's own method: a saved model is unpatched, and loads without us."""
        return getattr, (self._block(), "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        if block is None:
            raise ReferenceError("the block that this forward belongs to no longer exists")
        if torch.compiler.is_dynamo_compiling() or self.tracer is None:
            return type(block).forward(block, *args, **kwargs)
        token = ledger.owner.set(self.tracer.ledger)
        try:
            return _run(self.tracer, block, args, kwargs)
        finally:
            ledger.owner.reset(token)


def _run(tracer: Tracer, block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    def original(reason: str) -> Any:
        ledger.record(tracer.name, Decision(None, reason))
        return type(block).forward(block, *args, **kwargs)

    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if not tensors:
        return original("it was given no tensor")
    where = device.of(tensors[0].device)
    if reason := dispatch.obstacle() or backends.refusal(where) or _objection(block, tensors):
        return original(reason)
    try:
        result = tracer.replay(block, args, kwargs)
        if result is not NOT_TRACED:
            return result
        if tracer.failure is None and not where.is_capturing():
            return tracer.trace(block, args, kwargs)
    except TraceError as error:
        reason = f"tracing failed ({error})"
    if reason is None:
        return original(
            tracer.failure or "not traced before graph capture: make one call outside it first"
        )
    # Bad arguments fail in Dynamo too. Give up on tracing only if eager can take them.
    result = original(reason)
    tracer.failure = reason
    return result


def _objection(block: torch.nn.Module, tensors: list[torch.Tensor]) -> str | None:
    """What a trace would not notice, and so must be checked on every call."""
    if compat.has_global_forward_hooks():
        return "a global module hook is registered"
    for module in compat.descendants(block):
        if compat.has_forward_hooks(module) or has_own_forward(module):
            return f"a {type(module).__name__} inside it has a hook or a forward of its own"
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, *block.parameters())):
        return "gradients are needed: call it under torch.no_grad()"
    return None
