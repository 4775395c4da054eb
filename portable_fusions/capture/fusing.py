"""``fuse``: any function of tensors, with its own bits and fewer kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch

from portable_fusions.capture.tracing import TraceError, Tracer, fall_back
from portable_fusions.kernels import threads
from portable_fusions.runtime import obstacles
from portable_fusions.spec import Decision, Unsupported
from portable_fusions.verify import gate

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MARK = "_portable_fusions"  # a fused function and its tracer. A wrapper of it gets a copy


def fuse(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The same function, with generated kernels in place of its chains of small ops.

    Results, strides, aliasing, side effects and errors stay the function's own. Its first call runs
    its own code, against which its trace is checked. Also a decorator, for methods too.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    tracer = Tracer(getattr(function, "__name__", type(function).__name__))

    @functools.wraps(function, updated=["__dict__"] * inspect.isfunction(function))
    def fused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        if reason := obstacles.present():
            return fall_back(tracer.name, reason, function, args, kwargs)  # type: ignore[no-any-return]
        return tracer.run(function, args, kwargs)  # type: ignore[no-any-return]

    setattr(fused, _MARK, (fused, tracer))
    return fused


def explain(fused: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Decision | None:
    """None if it is not from :func:`fuse`."""
    if inspect.ismethod(fused):
        fused, args = fused.__func__, (fused.__self__, *args)
    marked, tracer = getattr(fused, _MARK, (None, None))
    if tracer is None or marked is not fused:
        return None
    if reason := obstacles.present():
        return Decision(None, reason)
    call = vars(fused)["__wrapped__"], args, dict(kwargs)
    try:
        plans = tracer.find_or_trace(*call).plans(*call)
    except (TraceError, Unsupported) as refusal:
        return Decision(None, str(refusal))
    finally:
        threads.finish()
    decisions = [plan.decision for plan in plans if plan.launches or plan.is_eager]
    kernels = [each for each in decisions if each.kernel]
    reasons = dict.fromkeys(each.reason for each in decisions if each.reason != gate.VERIFIED)
    reason = "; ".join(reasons) or (gate.VERIFIED if kernels else "it computes nothing")
    names = ", ".join(dict.fromkeys(str(each.kernel) for each in kernels))
    source = "\n\n".join(dict.fromkeys(str(each.source) for each in kernels))
    return Decision(names or None, reason, source=source or None)
