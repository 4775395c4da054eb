"""Fusions that span a layer's modules: a residual sum inside the next norm, and Q, K and V at once.

The layer's own code is given objects that allow those uses and no other. That costs Python more
than it saves in launches, so it is done in captures alone, whose check then covers it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions.compat import module_state
from portable_fusions.regions import chains
from portable_fusions.regions.forwards import forward_of
from portable_fusions.regions.leaves import plain_weights
from portable_fusions.regions.recognition import Norm, Rotary
from portable_fusions.replay import steps
from portable_fusions.replay.steps import Call
from portable_fusions.runtime.fused import Fused
from portable_fusions.spec import Tensors, Unsupported

_AFTER_RESIDUAL = {
    chains.LLAMA_RMS_NORM: chains.RESIDUAL_LLAMA_RMS_NORM.fused,
    chains.GEMMA_RMS_NORM: chains.RESIDUAL_GEMMA_RMS_NORM.fused,
}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class _Sum:
    """The residual stream. Its latest ``update`` is added when it is next needed."""

    def __init__(self, total: torch.Tensor, update: torch.Tensor | None = None) -> None:
        self.total, self.update = total, update

    def __add__(self, update: torch.Tensor) -> _Sum:
        return _Sum(self.settled(), update)

    def settled(self) -> torch.Tensor:
        if self.update is not None:
            self.total, self.update = self.total + self.update, None
        return self.total


class _Projected:
    """Attention's input, once it has been multiplied by each weight."""

    def __init__(self, shape: torch.Size, weights: Tensors, products: Tensors) -> None:
        self.shape = shape
        self.products = dict(zip(map(id, weights), products, strict=True))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        match args:
            case (cls() as x, weight, None) if function is F.linear and id(weight) in x.products:
                return x.products.pop(id(weight))
        raise Unsupported("attention does more with its input than project it")


class Joined:
    """Runs layers with those fusions. Making one verifies the kernels, which a capture cannot.

    ``left`` has the reason for each op that is not used.
    """

    def __init__(self, calls: list[Call], hidden: torch.Tensor) -> None:
        joiner = _Joiner(hidden)  # apart from this, or a cycle would keep the weights alive
        self.left = joiner.left
        self._layers = {call.layer: joiner.layer(call.layer) for call in calls}

    def run(self, hidden: torch.Tensor, calls: list[Call]) -> torch.Tensor:
        joined = [call._replace(layer=self._layers[call.layer]) for call in calls]
        result: _Sum = steps.run(_Sum(hidden), joined)
        return result.settled()


class _Joiner:
    def __init__(self, hidden: torch.Tensor) -> None:
        self.left: dict[str, str] = {}
        # Each layout that the capture will meet is planned here, or planning would be captured.
        self._buffer = steps.like(hidden).copy_(hidden.detach())
        self._result = self._buffer.flip(-1).clone(memory_format=torch.contiguous_format)

    def layer(self, layer: torch.nn.Module) -> torch.nn.Module:
        parts = {}
        for name, child in module_state.children(layer).items():
            found = getattr(getattr(child and forward_of(child), "leaf", None), "found", None)
            if isinstance(found, Norm):
                parts[name] = steps.twin(child, forward=self._norm(child, found))
            elif isinstance(found, Rotary) and (forward := self._attention(child)):
                parts[name] = steps.twin(child, forward=forward)
        return steps.twin(layer, **parts)

    def _is_exact(self, op: Fused, tensors: Tensors, scalars: tuple[float, ...] = ()) -> bool:
        decision = op.plan(tensors, scalars).decision
        if decision.kernel is None or decision.error is not None:
            self.left[str(op.name)] = decision.reason
            return False
        return True

    def _norm(self, norm: torch.nn.Module, found: Norm) -> Callable[..., Any]:
        op, weight = _AFTER_RESIDUAL.get(found.op), getattr(norm, found.weight)

        def joins(total: torch.Tensor, update: torch.Tensor) -> bool:
            return op is not None and self._is_exact(op, (total, update, weight), (found.eps,))

        def forward(x: Any) -> Any:
            if type(x) is not _Sum:
                return norm.forward(x)
            if not op or x.update is None or not joins(x.total, x.update):
                return norm.forward(x.settled())
            x.total, normed = op((x.total, x.update, weight), (found.eps,))
            x.update = None
            return normed

        joins(self._buffer, self._result)
        joins(self._result.clone(), self._result)
        return forward

    def _attention(self, attention: torch.nn.Module) -> Callable[..., Any] | None:
        op, children = chains.LINEAR_QKV, module_state.children(attention)
        if not all(name in children for name in _PROJECTIONS):  # packed, as in Phi-3
            return None
        weights = tuple(plain_weights([children[name] for name in _PROJECTIONS]) or ())
        if not weights:
            self.left[str(op.name)] = "a projection has a bias or an adapter"
        if not weights or not self._is_exact(op, (self._result, *weights)):
            return None

        def forward(hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_exact(op, operands := (hidden_states, *weights)):
                products: Any = op(operands)
                hidden_states = _Projected(hidden_states.shape, weights, products)
            return attention.forward(hidden_states, *args, **kwargs)

        return forward
