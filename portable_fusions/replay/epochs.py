"""A decoder's captures, and when it may have another."""

from __future__ import annotations

import inspect
import re
from collections.abc import Hashable
from typing import Any

import torch

from portable_fusions import layout
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.replay import caches, pools
from portable_fusions.replay.budget import Budget, Held
from portable_fusions.replay.capture import Capture
from portable_fusions.replay.layers import Layers
from portable_fusions.replay.steps import Nones
from portable_fusions.spec import Unsupported

MOST_CAPTURES = 16
_MOST_ALIKE = 4  # entries that differ only in what they read from the cache
_PAUSE = 256  # steps, since each failed allocation empties the allocator's cache
_NO_ROOM = "too little free memory to copy the states in its cache"


class Entry(Held):
    """For the steps of one form whose caches give the same ``reads``: a capture, or why not."""

    def __init__(self, where: Device) -> None:
        super().__init__(where)
        self.reads, self.refusal = caches.Reads(object), ""
        self.capture: Capture | None = None
        self.pause = self.steps_left = 0  # before it is captured again

    def drop(self) -> None:
        """It then waits ever longer, or a small budget would capture all the time."""
        super().drop()
        self.capture = None
        self.steps_left, self.pause = self.pause, 4 * self.pause + 64


def _names_a_draw(forward: Any) -> bool:
    names = getattr(inspect.unwrap(forward), "__code__", forward.__code__).co_names
    return any(re.search("rand|uniform|bernoulli", name) for name in names)


class Epoch:
    """What is known while the layers stay as they are."""

    def __init__(self, decoder: torch.nn.Module, budget: Budget) -> None:
        self.layers, self.budget = Layers(decoder), budget
        self.refusal = self.layers.refusal
        self.may_draw = _names_a_draw(type(decoder).forward)  # until a step has shown otherwise
        self.entries: dict[Hashable, list[Entry]] = {}
        self.tuples: dict[Hashable, Nones | None] = {}  # see `Step`
        self._steps_left = 0  # before memory is asked for again

    def find(self, form: Hashable, cache: Any) -> tuple[Entry | None, Capture | None, list[Any]]:
        """With its capture, and what its reads give now."""
        for entry in self.entries.get(form, ()):
            capture = entry.capture  # first, since another thread may replace both
            if (read := entry.reads.of(cache)) is not None:
                return entry, capture, read
        return None, None, []

    def before_capture(
        self, form: Hashable, entry: Entry | None, cache: Any, where: Device
    ) -> caches.Part:
        """The cache as it is now. Raises if the step is not to be captured."""
        if entry and entry.refusal:
            raise Unsupported(entry.refusal)
        if entry and entry.steps_left > 0:
            entry.steps_left -= 1
            raise Unsupported("its capture has made room for others, within graph_bytes")
        if form not in self.entries and len(self.entries) >= MOST_CAPTURES:
            raise Unsupported(f"it has {MOST_CAPTURES} captures already")
        if entry is None and len(self.entries.get(form, ())) >= _MOST_ALIKE:
            raise Unsupported("what its layers read from the cache keeps changing")
        if reason := pools.obstacle(where):
            raise Unsupported(reason)
        self._steps_left -= 1
        if self._steps_left >= 0:
            raise Unsupported(_NO_ROOM)
        before = caches.Part(cache)
        sizes = [each.value.nbytes for each in before.states()]
        if sum(sizes) > self.budget.most:
            raise Unsupported(self.budget.refusal)
        room = sum(sizes) + 8 * max(sizes, default=0)  # for the step's own tensors too
        try:
            torch.empty(room, dtype=torch.uint8, device=where.handle)
            for state in before.states():
                state.value = layout.empty_as(state.value).copy_(state.value)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._steps_left = _PAUSE
            raise Unsupported(_NO_ROOM) from None
        return before
