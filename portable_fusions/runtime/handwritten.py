"""Functions that have a kernel written by hand: projections of a few rows, and a cache's append."""

from __future__ import annotations

import functools
import importlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions import backends, compat, layout
from portable_fusions.compiler.program import Ref
from portable_fusions.kernels import threads
from portable_fusions.runtime import ledger, modes, obstacles, planning
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.runtime.planning import Request
from portable_fusions.runtime.plans import Plan, Script
from portable_fusions.spec import (
    DTYPES,
    HALF_DTYPES,
    MOST_DECODED_ROWS,
    Call,
    Decision,
    Launch,
    Tensors,
    Unsupported,
)
from portable_fusions.verify import gate, handwritten, products, stock
from portable_fusions.verify.handwritten import Trial


def _kernels(name: str) -> Any:
    return importlib.import_module(f"portable_fusions.kernels.{name}")  # which imports Triton


class _Handwritten(Fused):
    dtypes: tuple[torch.dtype, ...] = DTYPES

    def new_plan(self, request: Request) -> Plan:
        plan = self._new_plan(request)
        self.outcome = Outcome(Counter([plan.decision.kernel] if plan.decision.kernel else []))
        return plan

    def _new_plan(self, request: Request) -> Plan:
        try:
            request.check()
            try:
                return self._launching(request)
            except Unsupported as refusal:
                return self._without_kernel(request, refusal)
        except Unsupported as refusal:
            return request.refused(refusal)
        finally:
            threads.finish()

    def _launching(self, request: Request) -> Plan:
        raise NotImplementedError

    def _without_kernel(self, request: Request, refusal: Unsupported) -> Plan:
        return request.refused(refusal)

    def _call(self, request: Request) -> Call:
        first = request.tensors[0]
        if reason := stock.eager().override_of(self.calls):
            raise Unsupported(reason)
        if any(
            (each.device, each.dtype) != (first.device, first.dtype) for each in request.tensors
        ):
            raise Unsupported("the tensors have different dtypes or devices")
        if first.dtype not in self.dtypes:
            raise Unsupported("one launch needs bfloat16 or float16")
        if not all(each.numel() and each.ndim for each in request.tensors):
            raise Unsupported("a tensor is empty or a scalar")
        if request.where.is_capturing():
            raise gate.Deferred(gate.CAPTURING)
        results = planning.eagerly(self.function, *request.tensors)
        return handwritten.call_of(
            request.tensors, results if type(results) is tuple else (results,)
        )

    def _trial(self, request: Request, call: Call, plan: Callable[..., Launch]) -> Trial:
        where = request.where
        plan = functools.partial(plan, tuning=backends.for_device(where).tuning)
        trial = Trial(f"{self.name}.one_launch", self.function, plan, where, call, request.tensors)
        gate.require_launchable(where, trial.launch)
        gate.binary(where, trial.launch).compile_ahead()
        return trial

    def _plan(self, trial: Trial, reason: str, compared: int, error: float | None = None) -> Plan:
        call, launch = trial.call, trial.launch
        decision = Decision(trial.name, reason, error, getattr(launch.source, "src", None))
        script, outs = (
            Script(trial.device, len(call.inputs)),
            [*enumerate(call.outs, len(call.inputs))],
        )
        script.on_its_device()
        script.say(
            f"{script.name(ledger.count)}({script.name(ledger.entry(str(self.name), decision))})"
        )
        for buffer, out in outs:
            script.allocate(Ref(buffer, out.shape, out.strides, 0, out.dtype))
        script.launch(launch)
        script.say(f"return {', '.join(f't{buffer}' for buffer, _ in outs)}")
        return Plan(decision, script.function(), True, (launch,), compared)


class Append(_Handwritten):
    """Its launch serves any length, which no generated kernel's does."""

    def _launching(self, request: Request) -> Plan:
        trial = self._trial(request, self._call(request), _kernels("append").plan)
        examine = functools.partial(handwritten.check, trial, handwritten.append_probes(trial))
        compared = gate.admit(trial.device, trial.launch.binary, trial.name, examine)
        return self._plan(trial, gate.VERIFIED, compared)


class Projections(_Handwritten):
    """``then`` of an input's projections, or without it the three themselves.

    ``activation`` is the kernel's name for the one in ``then``. Where one launch is refused, the
    vendor's BLAS does the projections and a generated kernel the rest.
    """

    dtypes = HALF_DTYPES

    def __init__(self, name: str, then: Fused | None = None, activation: str = "") -> None:
        def function(x: torch.Tensor, *weights: torch.Tensor) -> Any:
            projected = _projected(x, *weights)
            return then.function(*projected) if then else projected

        super().__init__(name, function, ("linear", *(then.calls if then else ())))
        self._then, self._activation = then, activation

    def context(self) -> Hashable:
        return obstacles.era, torch.is_grad_enabled(), modes.current().name, compat.blas_settings()

    def _planners(self, request: Request) -> Iterator[Callable[..., Launch]]:
        if self._then is None:
            yield _kernels("linear").plan_three
            return
        for library in backends.for_device(request.where).libraries:
            yield functools.partial(_kernels("linear").plan_gated, self._activation, library)

    def _launching(self, request: Request) -> Plan:
        x, *weights = request.tensors
        if math.prod(x.shape[:-1]) > MOST_DECODED_ROWS:
            raise Unsupported(f"x has more than {MOST_DECODED_ROWS} rows")
        if compat.is_autocasting(x.device.type):
            raise Unsupported("autocast chooses the dtype of matrix products")
        shapes = {weight.shape for weight in weights}
        if any(len(shape) != 2 for shape in shapes) or (self._then and len(shapes) > 1):
            raise Unsupported("the weights are not matrices of one shape")
        call, planners = self._call(request), list(self._planners(request))
        if any(out != layout.dense(out.shape, out.dtype) for out in call.outs):
            raise Unsupported("eager's result is not contiguous")
        how = {"may_approximate": modes.current().name == "approximate"}
        for planner in planners:
            trial = self._trial(request, call, planner)
            try:
                found = products.admit(trial, has_rival=planner is not planners[-1], **how)
            except Unsupported as refusal:
                if planner is planners[-1] or isinstance(refusal, gate.Deferred):
                    raise
            else:
                break
        error = found.error[0] if found.error else None
        return self._plan(trial.sliced(found.slices), found.reason, found.compared, error)

    def _without_kernel(self, request: Request, refusal: Unsupported) -> Plan:
        if self._then is None:
            # Three products are eager's own step, and no fallback.
            plan = request.refused(refusal)
            return plan._replace(run=lambda tensors, addresses: _projected(*tensors))
        if reason := stock.eager().foreign_override():  # which must not run once more
            raise Unsupported(reason)
        then = Fused(self.name, self._then.function, self._then.calls, note=str(refusal))

        def run(tensors: Tensors, addresses: list[int]) -> Any:
            return then(_projected(*tensors))

        if request.where.is_capturing():  # which would keep the projections of a trial
            return Plan(Decision(None, gate.CAPTURING), run)
        plan = then.plan(planning.eagerly(_projected, *request.tensors))
        is_final = plan.is_final and not isinstance(refusal, gate.Deferred)
        return plan._replace(run=run, is_final=is_final)


def _projected(x: torch.Tensor, *weights: torch.Tensor) -> Tensors:
    return tuple([F.linear(x, weight) for weight in weights])


def _gated(name: str, activation: str, activate: Callable[..., Any]) -> dict[Any, Projections]:
    def apart(gate: torch.Tensor, up: torch.Tensor) -> Any:
        return activate(gate) * up

    def packed(x: torch.Tensor) -> Any:
        return apart(*x.chunk(2, dim=-1))

    return {
        (activation, weights): Projections(title, Fused(title, then, [activation]), activation)
        for weights, title, then in ((2, name, apart), (1, f"packed_{name}", packed))
    }


def _appended(keys: torch.Tensor, values: torch.Tensor, key: Any, value: Any) -> Tensors:
    return torch.cat([keys, key], dim=-2), torch.cat([values, value], dim=-2)


# By their activation and their number of weights.
GATED = {
    **_gated("linear_swiglu", "silu", lambda x: F.silu(x)),
    **_gated("linear_geglu", "gelu", lambda x: F.gelu(x, approximate="tanh")),
}
LINEAR_QKV = Projections("linear_qkv")
APPEND = Append("append_keys_values", _appended)
