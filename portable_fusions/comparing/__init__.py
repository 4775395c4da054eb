"""``compare``: runs any model eager and patched, on copies of it."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import device
from portable_fusions.capture.tracing import given_to
from portable_fusions.comparing import copies, results
from portable_fusions.device import Device
from portable_fusions.patching import patch, unpatch
from portable_fusions.regions.finding import modules_of
from portable_fusions.regions.forwards import patched_modules
from portable_fusions.regions.reporting import Report, report

_WARM_UPS, _TIMED = 4, 5  # calls. Traces, convolutions and graphs have settled after the first four
_HOST = "cpu", "meta"


@dataclass(frozen=True, repr=False)
class Comparison:
    """Whether all results were ``identical``, and the median time of a warm call.

    Unless eager is ``repeatable`` and its results have no NaN (``finite``), that proves little.
    """

    identical: bool
    repeatable: bool
    finite: bool
    eager_ms: float
    patched_ms: float
    report: Report

    @property
    def speedup(self) -> float | None:
        """None if nothing was fused, since both then ran the same code."""
        return self.eager_ms / self.patched_ms if self.report.to_dict()["fused"] else None

    def __repr__(self) -> str:
        verdict = "Identical" if self.identical else "The results differ"
        verdict += "" if self.repeatable else ", and eager's own vary from run to run"
        verdict += "" if self.finite else ", but eager's have NaNs"
        times = f"{self.eager_ms:.2f} ms eager, {self.patched_ms:.2f} ms patched"
        speed = (
            f"{self.speedup:.2f}x eager's speed ({times})" if self.speedup else "Nothing was fused"
        )
        return f"{verdict}. {speed}.\n{self.report}"


def compare(model: Any, /, *args: Any, **kwargs: Any) -> Comparison:
    """Call a module or a pipeline eager and patched with these arguments, without gradients.

    Both are copies, which share its parameters unless it writes to them. Each call gets copies of
    the arguments and the same random state. A patched model is compared as it is, with its graphs.
    """
    weights = [weight for module in modules_of(model) for weight in module.parameters(False)]
    shared = [each for each in weights if not torch.nn.parameter.is_lazy(each)]
    devices = device.of_tensors([*weights, *given_to(args, kwargs)])
    if all(each.handle.type in _HOST for each in devices):  # offloading may take it to a GPU
        devices.add(device.available()[0])
    call = functools.partial(_call, devices, args, kwargs)
    copies.require_own_code(model, shared)
    twin = functools.partial(copies.of, model, () if _writes(model, shared, call) else shared)

    _, control = call(unpatch(twin()))
    eager, patched = unpatch(twin()), twin() if patched_modules(model) else patch(twin())
    times: list[tuple[float, float]] = []
    identical = repeatable = finite = True
    for turn in range(_WARM_UPS + _TIMED):
        order = -1 if turn % 2 else 1  # which cancels a card's drift
        (eager_ms, expected), (patched_ms, found) = [*map(call, (eager, patched)[::order])][::order]
        identical &= results.are_identical(found[0] + found[1], expected[0] + expected[1])
        if not turn:
            repeatable = results.are_identical(control[0] + control[1], expected[0] + expected[1])
            finite = not any(each.isnan().any() for each in expected[0] if torch.is_tensor(each))
            del control
        times.append((eager_ms, patched_ms))
    eager_ms, patched_ms = map(statistics.median, zip(*times[_WARM_UPS:], strict=True))
    return Comparison(identical, repeatable, finite, eager_ms, patched_ms, report(patched))


def _writes(model: Any, shared: list[Any], call: Callable[..., Any]) -> bool:
    """Whether these calls would change a parameter. A rehearsal is stopped before it does."""
    twin = unpatch(copies.of(model, shared))
    try:
        for _ in range(_WARM_UPS + _TIMED):
            call(twin, copies.Sparing(shared))
    except copies.Written:
        return True
    return False


def _call(
    devices: set[Device], args: Any, kwargs: Any, contender: Any, watch: Any = None
) -> tuple[float, tuple[list[Any], list[Any]]]:
    """Its milliseconds, with the leaves of its result and of its arguments, which it may change."""
    args, kwargs = copies.of((args, kwargs))
    with torch.no_grad(), _same_draws(devices), watch or contextlib.nullcontext():
        start = _clock(devices)
        result = contender(*args, **kwargs)
        result = [*result] if isinstance(result, Iterator) else result
        elapsed = _clock(devices) - start
    leaves = results.leaves(result)
    if all(type(each) is int for each in leaves):
        raise ValueError(f"the model returns a {type(result).__name__} with nothing to compare")
    return elapsed * 1e3, (leaves, results.leaves((args, kwargs)))


def _clock(devices: set[Device]) -> float:
    for each in devices:
        each.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def _same_draws(devices: set[Device]) -> Iterator[None]:
    with contextlib.ExitStack() as states:
        states.enter_context(torch.random.fork_rng([]))
        for each in (x.handle for x in devices if x.handle.type not in _HOST):
            states.enter_context(torch.random.fork_rng([each], device_type=each.type))
        yield
