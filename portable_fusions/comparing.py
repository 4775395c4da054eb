"""``compare``: runs any model eager and patched, on copies of it."""

from __future__ import annotations

import contextlib
import copy
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import device
from portable_fusions.capture.tracing import given_to
from portable_fusions.device import Device
from portable_fusions.patching import patch, unpatch
from portable_fusions.regions.finding import modules_of
from portable_fusions.regions.forwards import patched_modules
from portable_fusions.regions.reporting import Report, report
from portable_fusions.verify import bits

_WARM_UPS, _TIMED = 4, 5  # calls. Traces, convolutions and graphs have settled after the first four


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

    Both are copies that share its parameters, and each call gets copies of the arguments and the
    same random state. A model that is patched already is compared as it is, with its graphs.
    """
    weights = [weight for module in modules_of(model) for weight in module.parameters(False)]
    devices = device.of_tensors([*weights, *given_to(args, kwargs)])

    def twin() -> Any:
        return copy.deepcopy(model, {id(weight): weight for weight in weights})

    def call(contender: Any) -> tuple[float, list[Any]]:
        computed = (x for x in given_to(args, kwargs) if torch.is_tensor(x) and x.grad_fn)
        given, named = copy.deepcopy(
            (args, kwargs), {id(x): copy.deepcopy(x.detach()) for x in computed}
        )
        with torch.no_grad(), _same_draws(devices):
            start = _clock(devices)
            result = contender(*given, **named)
            return (_clock(devices) - start) * 1e3, [*_leaves(result, {})]

    eager, patched = unpatch(twin()), twin() if patched_modules(model) else patch(twin())
    _, control = call(unpatch(twin()))
    times: list[tuple[float, float]] = []
    identical = repeatable = finite = True
    for turn in range(_WARM_UPS + _TIMED):
        order = -1 if turn % 2 else 1  # which cancels a card's drift
        (eager_ms, expected), (patched_ms, found) = [*map(call, (eager, patched)[::order])][::order]
        identical &= _are_identical(found, expected)
        if not turn:
            repeatable, control = _are_identical(control, expected), []
            finite = not any(each.isnan().any() for each in expected if torch.is_tensor(each))
        times.append((eager_ms, patched_ms))
    eager_ms, patched_ms = map(statistics.median, zip(*times[_WARM_UPS:], strict=True))
    return Comparison(identical, repeatable, finite, eager_ms, patched_ms, report(patched))


def _clock(devices: set[Device]) -> float:
    for each in devices:
        each.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def _same_draws(devices: set[Device]) -> Iterator[None]:
    with contextlib.ExitStack() as states:
        states.enter_context(torch.random.fork_rng([]))
        for each in (x.handle for x in devices if x.handle.type not in ("cpu", "meta")):
            states.enter_context(torch.random.fork_rng([each], device_type=each.type))
        yield


def _leaves(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The tensors, bytes and constants of a result, such as an output class or a list of images."""
    if torch.is_tensor(value):
        yield value if value.layout == torch.strided else value.to_dense()
    elif hasattr(value, "tobytes"):
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | complex | None):
        yield repr(value)
    elif id(value) not in seen and not callable(value):
        seen[id(value)] = value
        if isinstance(value, Mapping):
            value = [*value.items()]
        parts = (
            value if isinstance(value, tuple | list) else getattr(value, "__dict__", {}).values()
        )
        yield len(parts)
        for part in parts:
            yield from _leaves(part, seen)


def _are_identical(found: list[Any], expected: list[Any]) -> bool:
    return len(found) == len(expected) and all(
        bits.are_identical(a, b)
        if torch.is_tensor(a) and torch.is_tensor(b)
        else type(a) is type(b) and a == b
        for a, b in zip(found, expected, strict=True)
    )
