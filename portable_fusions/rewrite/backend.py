"""``torch.compile(module, backend="portable_fusions")``, which finds this by its entry point."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from portable_fusions import dispatch, ledger
from portable_fusions.compat import fidelity
from portable_fusions.kernels import threads
from portable_fusions.rewrite import trust
from portable_fusions.rewrite.rewriter import rewrite
from portable_fusions.spec import PLAIN, Decision


def compile_graph(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Replace the chains that match. All else runs as eager runs it; no code is generated."""
    unwinding = trust.secure(module.graph)
    original = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    is_plain = all(type(each) in PLAIN for each in inputs if isinstance(each, torch.Tensor))
    refusal = rewrite(module).refusal if is_plain else "it uses a tensor subclass"
    threads.finish()

    def run(*inputs: Any) -> Any:
        if reason := refusal or dispatch.obstacle():
            ledger.record("a compiled graph", Decision(None, reason))
            return original.forward(*inputs)
        return module.forward(*inputs)

    return unwinding(run)


def _count_break(reason: str) -> None:
    ledger.count(ledger.entry("a step between compiled graphs", Decision(None, reason)))


fidelity.faithful(compile_graph, _count_break)
