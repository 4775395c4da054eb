"""A decoder's captures, and when it may have another."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from portable_fusions.device import Device
from portable_fusions.replay import caches, pools
from portable_fusions.replay.budget import Budget, Held
from portable_fusions.replay.capture import Capture
from portable_fusions.replay.watch import Snapshot
from portable_fusions.spec import Unsupported

MOST_CAPTURES = 16
_MOST_ALIKE = 4  # entries that differ only in what they read from the cache


class Entry(Held):
    """For the steps of one form whose caches give the same ``reads``: a capture, or why not."""

    def __init__(self, where: Device, reads: caches.Reads) -> None:
        super().__init__(where)
        self.reads, self.refusal = reads, ""
        self.capture: Capture | None = None
        self.pause = self.steps_left = 0  # before it is captured again

    def drop(self) -> None:
        """It then waits ever longer, or a small budget would capture all the time."""
        super().drop()
        self.capture = None
        self.steps_left, self.pause = self.pause, 4 * self.pause + 64


class Epoch:
    """What is known while the layers stay as they are."""

    def __init__(self, decoder: torch.nn.Module, budget: Budget) -> None:
        self.watch, self.budget = Snapshot(decoder), budget
        self.refusal = self.watch.refusal
        self.entries: dict[Hashable, list[Entry]] = {}

    def find(self, form: Hashable, cache: Any) -> tuple[Entry | None, list[Any]]:
        """With what its reads give now."""
        for entry in self.entries.get(form, ()):
            if (read := entry.reads.of(cache)) is not None:
                return entry, read
        return None, []

    def stand_in(
        self, form: Hashable, entry: Entry | None, cache: Any, where: Device
    ) -> caches.StandIn:
        """For the cache as it is now. Raises if the step is not to be captured."""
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
        before = caches.Part(cache)
        states = [*before.states()]
        if sum(each.value.nbytes for each in states) > self.budget.most:
            raise Unsupported(self.budget.refusal)
        try:
            for state in states:
                state.value = state.value.clone()
            return caches.StandIn(before, self.watch.code, where.handle)
        except RuntimeError as error:
            raise Unsupported(pools.reason_of(error)) from None
