"""Bounds the memory that one model's graphs hold."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from portable_fusions.device import Device
from portable_fusions.replay import pools
from portable_fusions.spec import Unsupported

BUDGET = 2**30  # bytes
GRAPH_BYTES = 2**18  # what the driver holds for one, roughly

tick = itertools.count().__next__


class Held:
    """Graphs that go together, with their buffers. ``used`` is the tick of their last replay."""

    def __init__(self, where: Device) -> None:
        self.where, self.size, self.used = where, 0, 0

    def drop(self) -> None:
        if self.size:
            self.where.record_event().synchronize()  # a replay may still be reading the buffers
        self.size = 0


class Budget:
    """At most ``most`` bytes are held, and what was used least recently goes first."""

    def __init__(self, most: int) -> None:
        self.most, self.refusal = most, f"it needs more than the {most:,} bytes of graph_bytes"
        self._held: weakref.WeakSet[Held] = weakref.WeakSet()

    def __deepcopy__(self, memo: dict[int, Any]) -> Budget:
        return type(self)(self.most)

    def grant(self, held: Held, size: int) -> None:
        """That many bytes more. Call it during the pool's turn."""
        if held.size + size > self.most:
            raise Unsupported(self.refusal)
        self._held.add(held)
        held.size += size
        others = sorted((x for x in self._held if x.size and x is not held), key=lambda x: -x.used)
        while held.size + sum(each.size for each in others) > self.most:
            others.pop().drop()

    def clear(self) -> None:
        for held in [*self._held]:
            with pools.pool_of(held.where).turn():
                held.drop()
