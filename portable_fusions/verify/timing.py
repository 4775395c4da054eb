"""Times a contender against eager, where equal bits alone do not earn it its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from portable_fusions.device import Device
from portable_fusions.spec import first_line
from portable_fusions.verify import gate

_ROUNDS = 7
_GAPS_MS = 0.005  # between eager's kernels, which a captured graph would close; measured on an H100
_CACHE_BYTES = 2**26


def measure_speedup(
    where: Device, eager: Callable[[], Any], fused: Callable[[], Any], *, is_cold: bool = True
) -> float:
    """By the device's own time. Cold caches, as in decoding, take memory to fill them with."""
    parts = 1 if is_cold else 64
    filler = torch.zeros(_CACHE_BYTES // 4 // parts, dtype=torch.float32, device=where.handle)
    fused()
    events = []
    for work in (eager, fused) * _ROUNDS:
        filler.expand(
            16 * parts, -1
        ).sum()  # also keeps the device busy until the host has queued the work
        start = where.record_event()
        work()
        events.append((start, where.record_event()))
    events[-1][1].synchronize()
    try:
        times = [float(start.elapsed_time(end)) for start, end in events]
    except RuntimeError as error:  # now and then, Level Zero has no time for an event
        raise gate.Deferred(f"the device gave no timing ({first_line(error)})") from None
    return (min(times[0::2]) - _GAPS_MS) / min(times[1::2])  # other work can only lengthen one
