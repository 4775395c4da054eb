"""The slow half of dispatch: take a call of a new geometry down its op's ladder."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from portable_fusions import backends, compat, device, gate, layout, products, stock
from portable_fusions.kernels.launcher import Runner
from portable_fusions.spec import (
    DTYPES,
    Call,
    Decision,
    Launch,
    Op,
    Scalars,
    Tensors,
    Unsupported,
    View,
    dtype_name,
)


@dataclass(frozen=True, slots=True)
class Plan:
    """How to run every call of one geometry. It is ``final`` unless a verdict is still open."""

    decision: Decision
    runner: Runner | None = None
    final: bool = True


def eager(reason: str, *, final: bool = True) -> Plan:
    return Plan(Decision(None, reason), final=final)


def plan(op: Op, tensors: Tensors, scalars: Scalars, out: torch.Tensor | None) -> Plan:
    """Choose the first kernel that takes the call and passes the gate, or else eager."""
    if reason := stock.eager().override_of(op.calls):
        return eager(reason)
    where = device.of(tensors[0].device)
    try:
        ladder = backends.for_device(where).ladder(op, tensors[0].dtype)
        call = describe(op, tensors, scalars, out)
    except Unsupported as refusal:
        return eager(str(refusal))

    refusals: dict[str, None] = {}  # in order, and each once
    final = True
    for kernel in ladder:
        try:
            trial = gate.Trial(op, kernel, where, call, kernel.plan(call), tensors, scalars)
            launch, decision = _admit(trial)
        except Unsupported as refusal:
            refusals[str(refusal)] = None
            final = final and not isinstance(refusal, gate.Deferred)
            continue
        if refusals and decision.error is None:
            decision = Decision(kernel.name, f"{'; '.join(refusals)}: using {kernel.name}")
        return Plan(decision, Runner(launch, call, where), final)
    reason = (
        "; ".join(refusals)
        or f"{where.vendor} has no {dtype_name(call.out.dtype)} kernel for this op"
    )
    return eager(f"{reason}: its parts run apart" if op.apart else reason, final=final)


def _admit(trial: gate.Trial) -> tuple[Launch, Decision]:
    if not trial.device.can_launch(trial.launch.programs, trial.launch.options["num_warps"]):
        raise Unsupported("the launch has more threads than this device counts in 32 bits")
    if trial.kernel.multiplies:
        return products.admit(trial)
    gate.admit(trial)
    return trial.launch, Decision(trial.kernel.name, gate.VERIFIED)


def describe(op: Op, tensors: Tensors, scalars: Scalars, out: torch.Tensor | None) -> Call:
    """The call as kernels see it. Raises :class:`Unsupported` for what no kernel can take."""
    _check_operands(op, tensors if out is None else (*tensors, out))
    dtype = tensors[0].dtype
    inputs = tuple(map(layout.view_of, tensors))
    shape = op.shape(*(view.shape for view in inputs))
    if not shape or 0 in shape:
        raise Unsupported("the result is empty or a scalar")
    if op.own_shapes:
        return _as_eager_lays_out(op, tensors, scalars, inputs)
    if out is not None:
        result = layout.view_of(out)
        if result.shape != shape or layout.may_overlap_itself(result):
            raise Unsupported("out has another shape than the result, or may overlap itself")
    elif op.uses_blas or _gives_plain_strides(tensors[0], inputs):
        result = layout.dense(shape, dtype)
    elif any(view.strides[-1] > 1 and view.shape[-1] > 1 for view in inputs if view.shape):
        raise Unsupported(layout.NOT_DENSE)
    else:
        call = _as_eager_lays_out(op, tensors, scalars, inputs)
        if len(set(call.outs)) > 1:
            raise Unsupported("the results would be laid out differently")
        return call
    return Call(result, inputs, (result,) * (op.results - 1))


def _as_eager_lays_out(
    op: Op, tensors: Tensors, scalars: Scalars, inputs: tuple[View, ...]
) -> Call:
    """A result's strides are part of the contract. For odd layouts, only eager knows them."""
    results = op.expected(tensors, scalars)
    first, *others = (View(tuple(t.shape), t.stride(), inputs[0].dtype) for t in results)
    return Call(first, inputs, tuple(others))


def _gives_plain_strides(first: torch.Tensor, inputs: tuple[View, ...]) -> bool:
    # An axis of size one can have any stride in a contiguous tensor, and empty_like keeps it.
    if first.is_contiguous() and first.stride() != layout.dense(first.shape, first.dtype).strides:
        return False
    return all(layout.is_row_major(view.shape, view.strides) for view in inputs)


def _check_operands(op: Op, operands: Tensors) -> None:
    dtype, where = operands[0].dtype, operands[0].device
    if any(tensor.device != where for tensor in operands):
        raise Unsupported("the tensors are on different devices")
    if not op.takes([tensor.dtype for tensor in operands]):
        raise Unsupported("the tensors have different dtypes")
    if dtype not in DTYPES:
        raise Unsupported(f"no kernel for {dtype_name(dtype)}: use bfloat16, float16 or float32")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        raise Unsupported("gradients are needed: call it under torch.no_grad()")
    if any(tensor.is_neg() or tensor.is_conj() for tensor in operands):
        raise Unsupported("a tensor is a lazily negated or conjugated view")
    if op.autocasts_to_fp32 and dtype != torch.float32 and compat.is_autocasting(where.type):
        raise Unsupported("autocast runs this op in float32")
    if op.uses_blas and compat.is_autocasting(where.type):
        raise Unsupported("autocast chooses the dtype of matrix products")
