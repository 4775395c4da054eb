"""Appends a step's keys and values to the cache in one launch, where its code does only that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from portable_fusions import compat, device, layout
from portable_fusions.replay.taping import Tape
from portable_fusions.runtime import ledger
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.handwritten import APPEND
from portable_fusions.spec import Tensors, Unsupported
from portable_fusions.verify import gate

# From a layer's index, its key and its value, to what the cache would return, or else None.
Append = Callable[[int, torch.Tensor, torch.Tensor], Tensors | None]

_NO_ROOM = "too little free memory to prepare its launch"


class Kept(NamedTuple):
    """A launch is ``call(stream(), *handles, *addresses, *fixed)``."""

    call: Callable[..., None]
    handles: tuple[Any, ...]
    fixed: tuple[Any, ...]
    stream: Callable[[], int]
    entry: ledger.Entry


@contextlib.contextmanager
def _room_needed() -> Iterator[None]:
    """Eager's own calls need less memory than planning does, so they may still succeed."""
    try:
        yield
    except RuntimeError as error:
        if not device.is_out_of_memory(error):
            raise
        raise Unsupported(_NO_ROOM) from None


@_room_needed()
def direct_launch(fused: Fused, tensors: Tensors) -> Kept:
    """Verify the function's one kernel, and keep its launch. The caller must mind the layouts."""
    plan, where = fused.plan(tensors), device.of(tensors[0].device)
    if len(plan.launches) != 1:
        raise Unsupported(plan.decision.reason if plan.is_final else _NO_ROOM)
    [launch] = plan.launches
    if not (binary := gate.binary(where, launch)).is_direct:
        raise Unsupported("this Triton's ordinary launch is slower than eager")
    return Kept(
        *binary.start_of(launch), where.raw_stream, ledger.entry(str(fused.name), plan.decision)
    )


def only_appends(cache: Any, index: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether ``cache.update(key, value, index, ...)`` is the op, stored and returned.

    The code must be transformers' own. It is taped on small tensors, with no other state to read.
    """
    if type(index) is not int or not 0 <= index < len(cache.layers):
        return False
    update = type(cache.layers[index]).update

    class StandIn(SimpleNamespace):
        def __getattr__(self, name: str) -> Any:
            raise Unsupported(name)

    keys, values, key, value = tensors = [torch.empty(1, 1, 2, 1, device="meta") for _ in range(4)]
    layer = StandIn(keys=keys, values=values, is_initialized=True)
    whole = StandIn(
        layers=[None] * index + [StandIn(update=update.__get__(layer))],
        offloading=False,
        layer_class_to_replicate=getattr(cache, "layer_class_to_replicate", None),
    )
    try:
        with Tape(tensors) as tape:
            returned = type(cache).update(whole, key, value, index, *args, **kwargs)
        with Tape(tensors) as expected:
            APPEND.function(*tensors)
    except Exception:
        return False
    *_, first, second = tape.graph.nodes
    is_same = str(tape.graph) == str(expected.graph) and not tape.has_asked
    is_kept = tape.spelled([*returned, layer.keys, layer.values]) == [first, second] * 2
    return is_same and is_kept and len(vars(layer)) == len(vars(whole)) == 3


class Appender:
    """For the layers that append like this one. Making it verifies the kernel, or raises.

    ``key`` and ``value`` are the layer's buffers.
    """

    def __init__(self, cache: Any, index: int, key: torch.Tensor, value: torch.Tensor) -> None:
        layer = cache.layers[index]
        self._index, self._new = index, (key, value)
        self._code = type(cache).update, type(layer).update
        # By the length's power of two, which sets the grid. The layer has just been appended to.
        first = direct_launch(APPEND, (layer.keys, layer.values, key, value))
        self._launches = {layer.get_seq_length().bit_length(): first}

    def takes(self, cache: Any, index: int, key: torch.Tensor, value: torch.Tensor) -> bool:
        is_same = type(cache.layers[index]).update is self._code[1]
        return is_same and [*map(layout.view_of, (key, value))] == [*map(layout.view_of, self._new)]

    def _prepare(self, length: int) -> tuple[Kept, Callable[[Any], bool]]:
        """The launch for keys of this length, and a test for their layout."""
        size = length.bit_length()
        with _room_needed():
            like = self._allocator(length)()
        if size not in self._launches:
            self._launches[size] = direct_launch(APPEND, (like, like, *self._new))
        return self._launches[size], compat.likeness(like)

    def for_step(self, cache: Any, ran: list[ledger.Entry]) -> Append | None:
        """It takes layers as long as this one is now, and notes each launch in ``ran``."""
        layers, (outer, inner) = cache.layers, self._code
        first = layers[self._index] if self._index < len(layers) else None
        if first is None or type(cache).update is not outer or type(first).update is not inner:
            return None
        length = first.get_seq_length()
        try:
            (call, handles, (_, *fixed), stream, entry), is_alike = self._prepare(length)
        except Unsupported:
            return None
        allocate = self._allocator(length + 1)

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
            new = key.data_ptr(), value.data_ptr()
            call(stream(), *handles, *outs, keys_at, values_at, *new, length, *fixed)
            layer.keys, layer.values = keys, values
            ran.append(entry)
            return keys, values

        return append

    def _allocator(self, length: int) -> Callable[[], torch.Tensor]:
        key = self._new[0]
        shape = (*key.shape[:2], length, key.shape[-1])
        return compat.allocator(
            shape, layout.dense(shape, key.dtype).strides, key.dtype, key.device
        )
