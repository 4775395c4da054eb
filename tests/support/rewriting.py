"""Runs a function through the rewriter, and holds the result to the function itself."""

import torch

from portable_fusions.rewrite import rewrite
from tests.support.checks import assert_identical, calls


def rewritten(function, args, dynamic=False):
    """The rewriter's outcome, having checked the results and that each chain ran a kernel.

    The outcome's ``code`` is the rewritten graph's.
    """
    outcomes = []
    torch.compiler.reset()

    def backend(module, inputs):
        outcomes.append(rewrite(module))
        outcomes[-1].code = module.code
        return module.forward

    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    with calls() as made:
        actual = compiled(*(arg.clone() for arg in args))
    expected = function(*(arg.clone() for arg in args))
    for pair in zip(
        *(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True
    ):
        assert_identical(*pair)
    [outcome] = outcomes
    assert outcome.refusal is None
    assert [why for kernel, why in made if kernel is None] == []
    assert len(made) >= outcome.chains.total()
    return outcome
