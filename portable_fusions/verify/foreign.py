"""Holds a plug-in's kernel to its op's eager expression.

Nothing is known of what steers such a kernel, so it is probed at each layout that it is to serve.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from portable_fusions import layout
from portable_fusions.compat import aten
from portable_fusions.spec import Tensors, Unsupported
from portable_fusions.verify import bits, gate, probes
from portable_fusions.verify.samples import Samples

FEWEST_ELEMENTS = 256  # of a result, or the probes would take too many launches
_LEAD = 512  # bytes before every other probe, since one plan serves views at any offset

Function = Callable[..., Any]


def check(kernel: Function, eager: Function, live: Tensors) -> int:
    """The number of values compared. Raises ``gate.KernelFault``, or else ``Unsupported``."""
    count = eager(*live).numel()
    is_small = count < FEWEST_ELEMENTS or not all(x.numel() for x in live)
    if is_small or any(layout.may_overlap_itself(x.shape, x.stride()) for x in live):
        raise Unsupported("the call is too small to probe, or an operand overlaps itself")
    compared, rounds, first = 0, -(-probes.ELEMENTS // count), None
    leads = itertools.cycle((0, _LEAD))
    for kind in probes.KINDS:
        makers = zip(live, itertools.chain(kind, itertools.cycle(kind[1:])), strict=False)
        data = [_data(x, make, seed, rounds) for seed, (x, make) in enumerate(makers)]
        for values in zip(*data, strict=True):
            pairs = _results(kernel, eager, live, values, next(leads))
            compared += gate.compare(pairs, "probe outputs")
            first = first or pairs[0]
    compared += gate.compare(_results(kernel, eager, live, live, _LEAD), "live outputs")
    if first and not bits.are_identical(*first):
        raise gate.KernelFault("writes to the result of an earlier call")
    return compared


def _data(like: torch.Tensor, make: probes.Make, seed: int, rounds: int) -> torch.Tensor:
    """The values of each round. A large tensor repeats its rows, with a period that no axis has."""
    width = like.shape[-1] if like.ndim else 1
    rows = rounds * like.numel() // width
    period = max(67, 2**17 // width)
    while math.gcd(period, like.numel() // width) > 1:
        period += 1
    drawn = make(Samples(like.dtype, seed, like.device), min(rows, period), width)
    return drawn[torch.arange(rows, device=like.device) % len(drawn)].view(rounds, *like.shape)


def _results(
    kernel: Function, eager: Function, live: Tensors, values: Tensors, lead: int
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Of two calls, each beside eager's. They get copies with the live strides and alignment."""
    given = [layout.empty_as(x, lead).copy_(each) for x, each in zip(live, values, strict=True)]
    ours = gate.attempt(lambda: kernel(*given))  # first, or it may be handed eager's old memory
    if ours is NotImplemented:
        raise Unsupported("it declines the call")
    if not all(map(bits.are_identical, given, values)):
        raise gate.KernelFault("writes to an input")
    if type(ours) is not torch.Tensor or aten.storage_of(ours) in {*map(aten.storage_of, given)}:
        raise gate.KernelFault("returns no new tensor")
    expected = eager(*given)
    if (ours.device, ours.stride()) != (expected.device, expected.stride()):
        raise gate.KernelFault("would return another device or other strides than eager")
    again = gate.attempt(lambda: kernel(*given))
    if aten.storage_of(again) == aten.storage_of(ours):
        raise gate.KernelFault("returns the same memory from two calls")
    return [(ours, expected), (again, expected)]
