"""The fast half of dispatch: look a call's plan up, count it, and run it."""

from __future__ import annotations

from typing import Any

import torch

from portable_fusions import compat, device, layout, ledger, modes, planning
from portable_fusions.planning import Plan
from portable_fusions.spec import ArgumentError, Op, Scalars, Tensors

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_PLANS = 2048  # a forgotten plan costs some arithmetic to rebuild, never a compile or a check

_plans: dict[tuple[Any, ...], Plan] = {}


def run(
    op: Op, tensors: Tensors, scalars: Scalars = (), out: torch.Tensor | None = None
) -> torch.Tensor:
    """Run the op with a verified kernel, or as its eager expression."""
    if torch.compiler.is_dynamo_compiling():
        return _deliver(op, op.eager(*tensors, *scalars), out)
    if out is not None:
        _check_out(op, tensors, out)
    plan = choose(op, tensors, scalars, out)
    ledger.record(op.name, plan.decision)
    if plan.runner is None:
        return _deliver(op, op.eager(*tensors, *scalars), out)
    if out is None:
        out = tensors[0].new_empty_strided(plan.shape, plan.strides)
    else:
        torch.autograd.graph.increment_version(out)
    plan.runner(out, tensors, scalars)
    return out


def choose(op: Op, tensors: Tensors, scalars: Scalars, out: torch.Tensor | None) -> Plan:
    """The plan for this call. The first call of a signature verifies its kernel."""
    if reason := obstacle():
        return planning.eager(reason)
    for scalar in scalars:
        if type(scalar) not in (float, int):
            return planning.eager(f"a {type(scalar).__name__} stands where a float is expected")
    facts: list[Any] = [op, torch.is_grad_enabled()]
    for t in tensors if out is None else (*tensors, out):
        if type(t) not in _PLAIN:
            return planning.eager(f"a {type(t).__name__} is not a plain tensor")
        try:
            facts += (t.shape, t.stride(), t.data_ptr() & 15)
        except RuntimeError:
            return planning.eager("a tensor is sparse, nested or otherwise not strided")
        facts += (t.dtype, t.device, t.requires_grad, t.is_neg())
    if op.autocasts_to_fp32:
        facts.append(device.of(tensors[0].device).is_autocasting())
    if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
        return planning.eager("out is an inference tensor, outside inference mode")

    key = tuple(facts)
    plan = _plans.get(key)
    if plan is None:
        plan = planning.plan(op, tensors, scalars, out)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        if plan.final:
            _plans[key] = plan
    return plan


def obstacle() -> str | None:
    """Why no kernel may run here and now, whatever the arguments."""
    if modes.current().name == "off":
        return "the mode is off"
    if watcher := compat.interception():
        return f"{watcher} is active"
    return None


def _check_out(op: Op, tensors: Tensors, out: torch.Tensor) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{op.name}: out must be a tensor, not {type(out).__name__}")
    if type(out) not in _PLAIN or out.is_meta or compat.interception():
        return  # no memory to compare; eager finishes reading before it writes
    for tensor in tensors:
        if type(tensor) in _PLAIN and layout.overlap(tensor, out):
            raise ArgumentError(f"{op.name}: out overlaps an input, and inputs are never written")


def _deliver(op: Op, result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    for name in ("shape", "dtype", "device"):
        given, needed = getattr(out, name), getattr(result, name)
        if given != needed:
            raise ArgumentError(f"{op.name}: out has {name} {given}, but the result has {needed}")
    return out.copy_(result)
