"""Notices a model whose GPU waits for Python, which replayed graphs would help."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from portable_fusions import device
from portable_fusions.device import Device

_FIRST = 4  # call that is timed. Each later one is at the next power of two


def replaying_device(given: list[Any]) -> Device | None:
    """That of one of these tensors, if graphs could be replayed on it now."""
    found = device.of_tensors(given)
    return next((each for each in found if each.has_graphs and not each.is_capturing()), None)


class Pace:
    """A GPU that keeps up with the host takes no longer over a call than the host does."""

    def __init__(self, slack: float = 1.15) -> None:
        self._slack, self._calls = slack, 0
        self._latest: tuple[Any, Any, float] | None = None

    def is_due(self) -> bool:
        self._calls += 1
        return self._calls >= _FIRST and self._calls.bit_count() == 1

    def timed(self, where: Device, call: Callable[[], Any]) -> Any:
        start, began = where.record_event(), time.perf_counter()
        result = call()
        self._latest = start, where.record_event(), (time.perf_counter() - began) * 1e3
        return result

    def waits_for_host(self) -> bool:
        if self._latest is None:
            return False
        start, end, host_ms = self._latest
        try:
            return bool(start.elapsed_time(end) < self._slack * host_ms)
        except RuntimeError:  # the device is still at it, or gives no timing
            return False
