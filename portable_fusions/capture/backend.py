"""``torch.compile(module, backend="portable_fusions")``, which finds this by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from portable_fusions import backends, device
from portable_fusions.capture import trust
from portable_fusions.capture.graphs import Compiled
from portable_fusions.compat import fidelity
from portable_fusions.kernels import threads
from portable_fusions.runtime import ledger, obstacles
from portable_fusions.spec import PLAIN, Decision, Unsupported


def compile_graph(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Generate kernels for what the compiler knows. All else runs as eager runs it."""
    unwinding, refusal = trust.secure(module.graph), None
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    try:
        if any(type(each) not in PLAIN for each in tensors):
            raise Unsupported("it uses a tensor subclass")
        if unserved := backends.refusal_of_all(device.of_tensors(inputs)):
            raise Unsupported(unserved)
        compiled = Compiled(module)
        compiled.compile_ahead()
    except Unsupported as reason:
        refusal = str(reason)
    threads.finish()

    def run(*inputs: Any) -> Any:
        if reason := refusal or obstacles.present():
            ledger.record("a compiled graph", Decision(None, reason))
            return module.forward(*inputs)
        return compiled.run(*inputs)

    return unwinding(run)


def _count_break(reason: str) -> None:
    ledger.count(ledger.entry("a step between compiled graphs", Decision(None, reason)))


fidelity.faithful(compile_graph, _count_break)
