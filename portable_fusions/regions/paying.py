"""Whether a function's traces pay for their guards. Where they do not, its own code runs."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Hashable
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.capture.tracing import given_to
from portable_fusions.regions import finding
from portable_fusions.spec import PLAIN

_FEWEST_ELEMENTS = 2**20  # for which one op's quicker kernel makes up for the guards
_FEWEST_BYTES = 2**23  # of fused work, below which the host's time alone decides
FEWEST_REPLAYED = 6  # calls, which take the host longer than guards and a replay
WARM, _TIMED = 64, 12  # calls of a trace before it is timed, and then of each contender


def elements(args: Any, kwargs: Any) -> int:
    """Of the largest tensor that is given."""
    given = (*args, *kwargs.values()) if not compat.interception() else ()
    return max([each.numel() for each in given if type(each) in PLAIN], default=0)


def _kinds(args: Any, kwargs: Any) -> Hashable:
    return torch.is_grad_enabled(), *map(type, args), *map(type, kwargs.values())


class Race:
    """Times a trace against the function's own code, on calls of fewer than ``size`` elements."""

    def __init__(self, size: float) -> None:
        self.size, self.calls = size, 0
        self.seconds: tuple[list[float], list[float]] = [], []


class Payoff:
    """``idle`` has, by the kinds of the arguments, the elements from which a trace would pay."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.idle: dict[Hashable, float] = {}

    def is_idle(self, args: Any, kwargs: Any) -> bool:
        fewest = self.idle.get(_kinds(args, kwargs))
        return bool(fewest and (fewest == math.inf or elements(args, kwargs) < fewest))

    def _needs(self, fewest: float, args: Any, kwargs: Any) -> bool:
        is_enough = elements(args, kwargs) >= fewest
        if not is_enough:
            self.idle[_kinds(args, kwargs)] = fewest
        return is_enough

    def may_pay(self, args: Any, kwargs: Any) -> bool:
        """Before it is traced."""
        given = given_to(args, kwargs)
        has_tensors = any(isinstance(each, torch.Tensor | torch.nn.Module) for each in given)
        if not has_tensors or any(isinstance(each, torch.fx.Proxy) for each in given):
            return self._needs(math.inf, args, kwargs)
        is_forward = args and self._function is getattr(type(args[0]), "forward", None)
        has_one_op = is_forward and finding.has_one_op(args[0])
        return not has_one_op or self._needs(_FEWEST_ELEMENTS, args, kwargs)

    def pays(self, trace: Any, args: Any, kwargs: Any, *, is_replayed: bool) -> bool:
        """Going by what a new trace fuses, or replays. A small one gets a race."""
        calls = trace.compiled.calls_fused if trace.compiled else 0
        if is_replayed and trace.compiled and trace.compiled.calls_made >= FEWEST_REPLAYED:
            calls = FEWEST_REPLAYED
        if calls < 2 and not self._needs(_FEWEST_ELEMENTS if calls else math.inf, args, kwargs):
            return False
        trace.race = Race(elements(args, kwargs) * _FEWEST_BYTES / trace.compiled.bytes_fused)
        return True

    def raced(self, trace: Any, start: float, given: Any, args: Any, kwargs: Any) -> Any:
        """The call's result, by each contender in turn. The guards were entered at ``start``."""
        race, function = trace.race or Race(0), self._function  # another thread may have ended it
        race.calls += 1
        if race.calls > WARM and elements(args, kwargs) >= race.size:
            race.calls = 0
        if race.calls <= WARM:
            return trace.run(function, given, kwargs)
        ours, own = race.seconds
        if len(ours) <= len(own):
            result = trace.run(function, given, kwargs)
            ours.append(time.perf_counter() - start)
            return result
        start = time.perf_counter()
        result = function(*args, **kwargs)
        own.append(time.perf_counter() - start)
        if len(own) >= _TIMED:
            trace.race = None
            if statistics.median(ours) > statistics.median(own):
                self._needs(race.size, args, kwargs)
        return result
