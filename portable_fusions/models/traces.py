"""One trace of a block: its guards, its rewritten graph, and whether it may run.

Import it late, since it imports Dynamo.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from portable_fusions import rewrite
from portable_fusions.compat import dynamo, fidelity
from portable_fusions.models import audit
from portable_fusions.rewrite import trust
from portable_fusions.spec import PLAIN, Unsupported, first_line

_walk: ContextVar[audit.Walk | None] = ContextVar("portable_fusions.walk", default=None)


class Trace:
    """Of ``function(*args, **kwargs)``. Raises :class:`Unsupported` if that has none.

    ``fault`` is why the calls that ``fit`` it must run their own code. Otherwise they may ``run``
    it, once it ``is_trusted``.
    """

    def __init__(self, shapes: dynamo.Shapes, *call: Any) -> None:
        self.outcome = rewrite.Outcome()
        self.fault: str | None = "it makes no tensor"
        self.is_trusted = False
        try:
            backend = fidelity.faithful(functools.partial(self._backend))  # a method takes no mark
            traced = dynamo.Translation(backend, shapes, *call)
        except Exception as error:
            raise Unsupported(_reason(error)) from None
        self.fits, self.run, self.is_dead = traced.fits, traced.run, traced.is_dead

    def _backend(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        graph, unwinding = module.graph, trust.secure(module.graph)
        self.fault = fidelity.findings().effect or _subclass_in(inputs)
        if self.fault is None:
            self.outcome = rewrite.rewrite(module)
            self.fault = self.outcome.refusal

        def run(*inputs: Any) -> Any:
            if walk := _walk.get():
                return walk.through(graph, inputs, fidelity.SWITCHES)
            return module.forward(*inputs)

        return unwinding(run)

    def check(self, notes: audit.Notes, *call: Any) -> None:
        """Trust it or give it a fault, going by the notes of a call that fits."""
        walk = audit.Walk(notes)
        token = _walk.set(walk)
        try:
            walk.end(self.run(*call))
            self.is_trusted = True
        except Unsupported as difference:
            self.fault = str(difference)
        except Exception as error:  # such as a value that it reads from a tensor
            self.fault = (
                f"its trace cannot be checked ({type(error).__name__}: {first_line(error)})"
            )
        finally:
            _walk.reset(token)


def _reason(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, fidelity.Refusal):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, fidelity.Refusal):
        return cause.reason
    return f"tracing failed ({type(error).__name__}: {first_line(error)})"


def _subclass_in(inputs: Sequence[Any]) -> str | None:
    """A quantized weight passes, like any other whose ops stay within this process."""
    for each in inputs:
        is_weight = isinstance(each, torch.nn.Parameter) and not hasattr(each, "device_mesh")
        if isinstance(each, torch.Tensor) and type(each) not in PLAIN and not is_weight:
            return "it uses a tensor subclass"
    return None
