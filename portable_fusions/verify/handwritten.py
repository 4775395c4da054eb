"""Holds a hand-written kernel to its eager expression, on probes and then on the live call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from portable_fusions import layout
from portable_fusions.device import Device
from portable_fusions.spec import Call, Launch, Tensors, Unsupported
from portable_fusions.verify import bits, gate
from portable_fusions.verify.samples import Samples


@dataclass(frozen=True)
class Trial:
    """A call to hold a kernel to. ``plan`` raises ``Unsupported`` for one that it cannot take."""

    name: str
    eager: Callable[..., Any]
    plan: Callable[[Call], Launch]
    device: Device
    call: Call
    tensors: Tensors = field(repr=False)

    @functools.cached_property
    def launch(self) -> Launch:
        return self.plan(self.call)

    def expected(self, *tensors: torch.Tensor) -> Tensors:
        """Eager's results, as a tuple even if there is one."""
        results = self.eager(*tensors or self.tensors)
        return results if isinstance(results, tuple) else (results,)

    def sliced(self, slices: tuple[int, ...]) -> Trial:
        return dataclasses.replace(self, call=dataclasses.replace(self.call, slices=slices))

    def probe(self, tensors: Tensors) -> Trial:
        """A trial of the very same binary on other data."""
        call = dataclasses.replace(
            call_of(tensors, self.expected(*tensors)), slices=self.call.slices, stands_for=self.call
        )
        probe = dataclasses.replace(self, call=call, tensors=tensors)
        if probe.launch.binary != self.launch.binary:
            raise Unsupported("an operand is less aligned than its width allows")
        return probe

    def run(self, outs: Tensors) -> None:
        gate.run(self.device, self.launch, dict(enumerate((*self.tensors, *outs))))

    def outputs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each of the kernel's results beside eager's."""
        expected = self.expected()
        outs = tuple(bits.spoiled(each, torch.empty_like(each)) for each in expected)
        self.run(outs)
        return list(zip(outs, expected, strict=True))


def call_of(tensors: Tensors, results: Tensors) -> Call:
    """A result's strides are part of the contract, and only eager knows them."""
    return Call(tuple(map(layout.view_of, tensors)), tuple(map(layout.view_of, results)))


def check(trial: Trial, probes: Iterator[Tensors]) -> int:
    """The number of values compared. Raises ``gate.KernelFault``."""
    compared = sum(gate.compare(trial.probe(each).outputs(), "probe outputs") for each in probes)
    return compared + gate.compare(trial.outputs(), "live outputs")


def append_probes(live: Trial) -> Iterator[Tensors]:
    keys = live.tensors[0]
    make, width = Samples(keys.dtype), keys.shape[-1]
    for batch, heads, length in ((2, 3, 37), (1, 1, 1)):
        kept = (make.drawn(make.every_value(), batch, heads, length, width) for _ in range(2))
        packed = make.drawn(make.specials(), batch, 1, 2 * heads, width).to(keys.device)
        yield *(each.to(keys.device) for each in kept), *packed.transpose(1, 2).chunk(2, dim=1)
