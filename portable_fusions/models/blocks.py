"""The object that stands in for a patched block's ``forward``."""

from __future__ import annotations

import copy
import inspect
import types
import weakref
from typing import Any

import torch

from portable_fusions import ledger
from portable_fusions.models.running import BlockCall
from portable_fusions.models.tracing import Tracer

# Kept beside the blocks, since a hook library may bury our forward under its own.
forwards: weakref.WeakKeyDictionary[torch.nn.Module, BlockForward] = weakref.WeakKeyDictionary()


class BlockForward:
    """Stands in a block's ``__dict__`` as ``forward``. Without a tracer it only passes calls on."""

    def __init__(self, block: torch.nn.Module, tracer: Tracer | None) -> None:
        self._block = weakref.ref(block)  # so that `del model` frees its memory at once
        # Newer versions of Dynamo cannot look a method up on a class marked allow_in_graph.
        self._class_namespace = next(vars(k) for k in type(block).__mro__ if "forward" in vars(k))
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
        if torch.compiler.is_dynamo_compiling():
            return self._class_namespace["forward"](block, *args, **kwargs)
        if self.tracer is None:
            return type(block).forward(block, *args, **kwargs)
        token = ledger.owner.set(self.tracer.ledger)
        try:
            return BlockCall(self.tracer, block, args, kwargs).run()
        finally:
            ledger.owner.reset(token)
