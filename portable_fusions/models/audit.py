"""Holds a traced graph to the block's own code, once, before it is trusted.

Tracing is not always faithful: Dynamo decomposes some calls, and code can ask whether it is being
compiled. A graph has none of the block's effects on Python objects, so it can be rehearsed first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from portable_fusions import bits
from portable_fusions.device import Device
from portable_fusions.spec import PLAIN, Unsupported


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def rehearse(module: torch.fx.GraphModule, inputs: Any, where: Device) -> list[torch.Tensor]:
    """The graph's outputs, on the host so that they hold no device memory. Nothing else changes.

    Raises :class:`Unsupported` for a graph that cannot run one extra time.
    """
    tensors = list(tensors_in(inputs))
    if not all(type(tensor) in PLAIN or _is_quantized(tensor) for tensor in tensors):
        raise Unsupported("it uses a tensor subclass")
    code = "".join(getattr(part, "code", "") for part in module.modules())
    if "c10d" in code or "torch.distributed" in code:
        raise Unsupported("it communicates with other processes")

    saved = [(t, t.to("cpu", copy=True)) for t in tensors if type(t) is torch.Tensor]
    try:
        with where.random_state_kept():
            outputs = [tensor.cpu() for tensor in tensors_in(module.forward(*inputs))]
    finally:
        written = [(t, before) for t, before in saved if not _same(t.cpu(), before)]
        for tensor, before in written:
            tensor.copy_(before)
    if written:
        raise Unsupported("it writes to its inputs")
    return outputs


def _is_quantized(tensor: torch.Tensor) -> bool:
    """Or another kind of weight whose ops stay within this process."""
    return isinstance(tensor, torch.nn.Parameter) and not hasattr(tensor, "device_mesh")


def agrees(rehearsed: list[torch.Tensor], result: Any, arguments: Any) -> bool:
    """Whether the graph made every tensor of the result that is not just an argument."""
    passed = set(map(id, tensors_in(arguments)))
    made = (tensor.cpu() for tensor in tensors_in(result) if id(tensor) not in passed)
    return all(any(_same(tensor, output) for output in rehearsed) for tensor in made)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point():
        return torch.equal(a, b)
    # The first test is quick, and the second forgives the payloads of NaNs.
    return torch.equal(*map(bits.as_integers, (a, b))) or bits.count_differences(a, b) == 0
