"""Appends a step's keys and values to the cache in one launch, where its code does only that."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from portable_fusions import compat, dispatch, layout, ledger
from portable_fusions.kernels.launcher import Direct
from portable_fusions.models.symbols import Recorder, Symbol
from portable_fusions.ops.append import APPEND
from portable_fusions.spec import Op, Tensors, Unsupported

# From a layer's index, its key and its value, to what the cache would return, or else None.
Append = Callable[[int, torch.Tensor, torch.Tensor], Tensors | None]
Kept = tuple[Direct, ledger.Entry]

_FORMULA = "[{0}, {0}]".format("[cat([keys, key], -2), cat([values, value], -2)]")


def direct_launch(op: Op, tensors: Tensors, out: torch.Tensor | None = None) -> Kept:
    """Run the op's verified kernel once, and keep its launch. The caller must mind the layouts."""
    plan = dispatch.choose(op, tensors, (), out)
    if plan.runner is None:
        raise Unsupported(plan.decision.reason)
    plan.runner(None if out is None else (out,), tensors, ())
    if plan.runner.direct is None:
        raise Unsupported("this Triton's ordinary launch is slower than eager")
    return plan.runner.direct, ledger.entry(op.name, plan.decision)


def only_appends(cache: Any, index: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether ``cache.update(key, value, index, ...)`` is the op, stored and returned.

    It runs on symbols, and on stand-ins that have no other state for it to read.
    """
    if type(index) is not int or not 0 <= index < len(cache.layers):
        return False
    recorder = Recorder()
    keys, values, key, value = (Symbol(recorder, n) for n in ("keys", "values", "key", "value"))
    layer = SimpleNamespace(keys=keys, values=values, is_initialized=True)
    update = type(cache.layers[index]).update
    whole = SimpleNamespace(
        layers=[None] * index + [SimpleNamespace(update=update.__get__(layer))],
        offloading=False,
        layer_class_to_replicate=getattr(cache, "layer_class_to_replicate", None),
    )
    formula = recorder.formula(
        lambda: (
            type(cache).update(whole, key, value, index, *args, **kwargs),
            (layer.keys, layer.values),
        )
    )
    return formula == _FORMULA and len(vars(layer)) == len(vars(whole)) == 3


class Appender:
    """For the layers that append like this one. Making it verifies the kernel, or raises.

    ``key`` and ``value`` are the layer's buffers.
    """

    def __init__(self, cache: Any, index: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self._index, self._new = index, (key, value)
        self._code = type(cache).update, type(cache.layers[index]).update
        self._launches: dict[int, Kept] = {}  # by the length's power of two, which sets the grid
        self._launch_for(key.new_zeros(cache.layers[index].keys.shape))

    def takes(self, cache: Any, index: int, key: torch.Tensor, value: torch.Tensor) -> bool:
        is_same = type(cache.layers[index]).update is self._code[1]
        return is_same and [*map(layout.view_of, (key, value))] == [*map(layout.view_of, self._new)]

    def _launch_for(self, like: torch.Tensor) -> Kept:
        size = like.shape[2].bit_length()
        if size not in self._launches:
            self._launches[size] = direct_launch(APPEND, (like, like, *self._new))
        return self._launches[size]

    def for_step(self, cache: Any, ran: list[ledger.Entry]) -> Append | None:
        """It takes layers as long as this one is now, and notes each launch in ``ran``."""
        layers, (outer, inner) = cache.layers, self._code
        first = layers[self._index] if self._index < len(layers) else None
        if first is None or type(cache).update is not outer or type(first).update is not inner:
            return None
        (batch, heads, _, width), length = self._new[0].shape, first.get_seq_length()
        like = self._allocator((batch, heads, length, width))()
        try:
            launch, entry = self._launch_for(like)
        except Unsupported:
            return None
        is_alike, allocate = (
            compat.likeness(like),
            self._allocator((batch, heads, length + 1, width)),
        )

        def append(index: int, key: torch.Tensor, value: torch.Tensor) -> Tensors | None:
            layer = layers[index] if index < len(layers) else None
            if layer is None or type(layer).update is not inner or not layer.is_initialized:
                return None
            kept = layer.keys, layer.values
            if not (is_alike(kept[0]) and is_alike(kept[1])):
                return None
            keys_at, values_at = kept[0].data_ptr(), kept[1].data_ptr()
            if (keys_at | values_at) & 15:
                return None
            keys, values = allocate(), allocate()
            outs = keys.data_ptr(), values.data_ptr()
            launch((*outs, keys_at, values_at, key.data_ptr(), value.data_ptr()), (length,))
            layer.keys, layer.values = keys, values
            ran.append(entry)
            return keys, values

        return append

    def _allocator(self, shape: tuple[int, ...]) -> Callable[[], torch.Tensor]:
        key = self._new[0]
        return compat.allocator(
            shape, layout.dense(shape, key.dtype).strides, key.dtype, key.device
        )
