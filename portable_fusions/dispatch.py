"""The fast half of dispatch: look a call's plan up, count it, and run it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from portable_fusions import compat, layout, ledger, modes, planning, shards, stock
from portable_fusions.planning import Plan
from portable_fusions.spec import PLAIN, ArgumentError, Op, Scalars, Tensors

# A forgotten plan costs some arithmetic to rebuild, never a compile or a check.
_MOST_KEYS, _MOST_PLANS_PER_KEY = 512, 16

# A plan is filed under what is cheap to read, beside a guard for each operand that checks the rest.
_Guards = list[tuple[Callable[[Any], bool], int]]
_plans: dict[tuple[Any, ...], tuple[tuple[_Guards, Plan], ...]] = {}
era = object()  # a plan that is kept elsewhere holds while this is the same object
_address = torch.Tensor.data_ptr
_planned_for: stock.Eager | None = None


def run(
    op: Op, tensors: Tensors, scalars: Scalars = (), out: torch.Tensor | None = None
) -> torch.Tensor:
    """Run a user's call with a verified kernel, or as its eager expression."""
    if out is not None:
        check_out(op, tensors, out)
    if torch.compiler.is_dynamo_compiling():
        return _deliver(op, op.eager(*tensors, *scalars), out)
    if type(tensors[0]) not in PLAIN and out is None and (local := on_shards(op, tensors)):
        return local[1](run(op, local[0], scalars))
    result: torch.Tensor = follow(choose(op, tensors, scalars, out), op, tensors, scalars, out)
    if out is not None:
        torch.autograd.graph.increment_version(out)  # autograd does not see a kernel write
    return result


def on_shards(op: Op, tensors: Tensors) -> tuple[Tensors, shards.Join] | None:
    return None if obstacle() else shards.localise(op, tensors)


def call_site(op: Op) -> Callable[..., Any]:
    """:func:`run` for one place in a model, whose operands are much the same on every call.

    Its caller has looked for an :func:`obstacle`, and any ``out`` is new memory. Several results
    come as a tuple.
    """
    latest: tuple[Any, ...] = (None,) * 4  # the last plan whose operands were fully aligned

    def site(tensors: Tensors, scalars: Scalars, out: torch.Tensor | None = None) -> Any:
        nonlocal latest
        operands = tensors if out is None else (*tensors, out)
        context = era, read_context()
        are_alike, last_context, runner, entry = latest
        is_alike = context == last_context and are_alike(*operands)
        if is_alike and math.gcd(16, *map(_address, operands)) == 16:
            ledger.count(entry)
            return runner(None if out is None else (out,), tensors, scalars)

        plan = choose(op, tensors, scalars, out)
        if plan.runner and plan.final and math.gcd(16, *map(_address, operands)) == 16:
            entry = ledger.entry(op.name, plan.decision)
            latest = compat.likeness(*operands), context, plan.runner, entry
        return follow(plan, op, tensors, scalars, out)

    read_context = _blas_context if op.uses_blas else torch.is_grad_enabled
    site.__name__ = site.__qualname__ = op.name
    return site


def _blas_context() -> Hashable:
    return torch.is_grad_enabled(), modes.current().name, compat.blas_settings()


def follow(plan: Plan, op: Op, tensors: Tensors, scalars: Scalars, out: torch.Tensor | None) -> Any:
    if plan.runner is None and op.apart:
        return op.apart(*tensors, *scalars)
    ledger.record(op.name, plan.decision)
    if plan.runner is None:
        return _deliver(op, op.eager(*tensors, *scalars), out)
    return plan.runner(None if out is None else (out,), tensors, scalars)


def choose(op: Op, tensors: Tensors, scalars: Scalars, out: torch.Tensor | None) -> Plan:
    """The plan for this call. The first call of a signature verifies its kernel."""
    if reason := obstacle():
        return planning.eager(reason)
    operands = tensors
    if out is not None:
        if type(out) in PLAIN and out.is_inference() and not torch.is_inference_mode_enabled():
            return planning.eager("out is an inference tensor, outside inference mode")
        operands = (*tensors, out)
    first = tensors[0]
    shape = first.shape if type(first) in PLAIN and not first.is_nested else None
    context = _blas_context() if op.uses_blas else torch.is_grad_enabled()
    key = (op, shape, out is None, context, *map(type, scalars))
    known = _plans.get(key, ())
    for guards, plan in known:
        for tensor, (is_alike, offset) in zip(operands, guards):  # noqa: B905 (strict is slow)
            if not is_alike(tensor) or tensor.data_ptr() & 15 != offset:
                break
        else:
            return plan

    if reason := unplannable(operands, scalars):
        return planning.eager(reason)
    plan = planning.plan(op, tensors, scalars, out)
    if plan.final:
        if len(_plans) >= _MOST_KEYS:
            _plans.clear()
        guards = [(compat.likeness(tensor), tensor.data_ptr() & 15) for tensor in operands]
        _plans[key] = ((guards, plan), *known[: _MOST_PLANS_PER_KEY - 1])
    return plan


def unplannable(operands: Tensors, scalars: Scalars) -> str | None:
    for scalar in scalars:
        if type(scalar) not in (float, int):
            return f"a {type(scalar).__name__} stands where a float is expected"
    for tensor in operands:
        if type(tensor) not in PLAIN:
            return f"a {type(tensor).__name__} is not a plain tensor"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if any(getattr(tensor, "names", ())):
            return "a tensor has named axes"
    return None


def obstacle() -> str | None:
    """Why no kernel may run here and now, whatever the arguments.

    Every call passes here first, so this also drops the plans that were made for another eager.
    """
    global _planned_for
    eager = stock.eager()
    if eager is not _planned_for:
        forget()
        _planned_for = eager
    if modes.current().name == "off":
        return "the mode is off"
    if watcher := compat.interception():
        return f"{watcher} is active"
    return eager.obstacle


def forget() -> None:
    """Drop every plan, here and wherever else it is kept."""
    global era
    _plans.clear()
    era = object()


def check_out(op: Op, tensors: Tensors, out: torch.Tensor) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{op.name}: out must be a tensor, not {type(out).__name__}")
    compiling = torch.compiler.is_dynamo_compiling()  # a traced tensor has no address
    for tensor in tensors:
        if tensor is out or (not compiling and layout.overlap(tensor, out)):
            raise ArgumentError(f"{op.name}: out overlaps an input, and inputs are never written")


def _deliver(op: Op, result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    for name in ("shape", "dtype", "device"):
        given, needed = getattr(out, name), getattr(result, name)
        if given != needed:
            raise ArgumentError(f"{op.name}: out has {name} {given}, but the result has {needed}")
    return out.copy_(result)
