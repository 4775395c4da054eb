"""Ways to time work on a device. Contenders always take turns, since a card drifts as it heats."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from portable_fusions.device import Device
from portable_fusions.spec import Tensors

Result = TypeVar("Result")
Timer = Callable[[], float]  # microseconds for one call

_PRODUCT = re.compile(r"aten::(mm|addmm|bmm|baddbmm|\w*attention\w*|\w+_convolution)")
_HOST_CALLS = 200
_COPIED = 1 << 28  # bytes


def wall_seconds(where: Device, work: Callable[[], Result]) -> tuple[float, Result]:
    where.synchronize()
    start = time.perf_counter()
    result = work()
    where.synchronize()
    return time.perf_counter() - start, result


def medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    times = [{label: timer() for label, timer in timers.items()} for _ in range(rounds)]
    return {label: statistics.median(each[label] for each in times) for label in timers}


def device_timer(where: Device, function: Callable[..., Any], sets: Sequence[Tensors]) -> Timer:
    """Device time, over rotating operands and results so that a cache holds none of them."""
    function(*sets[0])
    replay = where.replayable(lambda: [function(*tensors) for tensors in (*sets, *sets)])

    def timer() -> float:
        replay()  # keeps the device busy while the host queues the timed replay
        start = where.record_event()
        replay()
        end = where.record_event()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / (2 * len(sets))

    return timer


def streaming_ms(where: Device, size: int) -> float:
    """The time to read this many bytes, at the rate of a copy that no cache can hold."""
    source = torch.randint(256, (min(size, _COPIED),), dtype=torch.uint8, device=where.handle)
    timer = device_timer(where, torch.empty_like(source).copy_, [(source,)])
    return medians({"copy": timer}, 5)["copy"] / 1e3 * size / (2 * len(source))


def host_timer(where: Device, function: Callable[..., Any], arguments: Sequence[Any]) -> Timer:
    """The time that it takes to queue a call."""
    function(*arguments)

    def timer() -> float:
        where.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            function(*arguments)
        return (time.perf_counter() - start) * 1e6 / _HOST_CALLS

    return timer


def other_kernel_ms(where: Device, work: Callable[[], Any]) -> float | None:
    """Device time outside matrix products and attention, or None if the profiler sees none."""
    with torch.profiler.profile(acc_events=True) as profile:
        wall_seconds(where, work)
    events = profile.events()
    kernels = (e for e in events if e.device_type.name != "CPU" and not e.is_user_annotation)
    total = sum(event.self_device_time_total for event in kernels)
    products = sum(e.self_device_time_total for e in events if _PRODUCT.fullmatch(e.name))
    return (total - products) / 1e3 if total else None
