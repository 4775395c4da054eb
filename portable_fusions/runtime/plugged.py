"""Gives a public op's call to a plug-in's kernel, once the gate has admitted it for that layout."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from portable_fusions import compat, layout
from portable_fusions.backends import plugins
from portable_fusions.device import Device
from portable_fusions.runtime import ledger, obstacles, planning
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.planning import Request
from portable_fusions.runtime.plans import Plan
from portable_fusions.spec import DTYPES, Decision, Tensors, Unsupported
from portable_fusions.verify import foreign, gate, stock


class Pluggable(Fused):
    """A plug-in's kernel goes before the library's own."""

    def new_plan(self, request: Request) -> Plan:
        own = super().new_plan(request)
        offered = plugins.kernels_for(request.where.vendor)
        for plugin in (each for each in offered if self.name in each.kernels):
            try:
                return _plan(request, plugin, self.context(), own)
            except gate.Deferred:
                own = own._replace(is_final=False)
            except Unsupported:
                continue
        return own


def _may_launch(where: Device) -> bool:
    """No probe can show that a kernel follows the current stream, or that it can be captured."""
    return where.is_on_default_stream() and not where.is_capturing()


def _plan(request: Request, plugin: plugins.Plugin, context: Hashable, own: Plan) -> Plan:
    """The library's ``own`` plan takes each call that the plug-in's kernel does not."""
    op, where, tensors, others = str(request.name), request.where, request.tensors, request.others
    name, function = f"{plugin.package}.{op}", plugin.kernels[op]
    request.check()
    if reason := gate.rejection(where, name) or stock.eager().override_of(request.calls):
        raise Unsupported(reason)
    are_floats = all(x.dtype in DTYPES and x.device == where.handle for x in tensors)
    if request.varies or compat.is_autocasting(where.handle.type) or not are_floats:
        raise Unsupported(
            "a plug-in takes floats on one device, with fixed numbers and no autocast"
        )
    if not _may_launch(where):
        raise gate.Deferred("a plug-in runs only on the default stream")

    def kernel(*given: Any) -> Any:
        return function(*given, *others)

    def eager(*given: Any) -> Any:
        return planning.eagerly(request.function, *given, *others)

    def examine() -> int:
        try:
            return foreign.check(kernel, eager, tensors)
        except gate.KernelFault as fault:  # it is then trusted with no layout
            gate.reject(where, name, name, str(fault), has_rival=False)
            obstacles.forget()
            raise Unsupported(str(fault)) from None

    question = name, context, repr(others), *map(layout.view_of, tensors)
    compared = gate.admit(where, question, name, examine)
    decision = Decision(name, gate.VERIFIED)
    entry = ledger.entry(op, decision)

    def run(given: Tensors, addresses: list[int]) -> Any:
        with where.entered_if_needed():
            result = kernel(*given) if _may_launch(where) else NotImplemented
        if result is NotImplemented:
            return own.run(given, addresses)
        ledger.count(entry)
        return result

    return Plan(decision, run, own.is_final, compared=compared)
