"""How a call was served, told from what ``checks.calls`` collected. Names of kernels may change."""

import pytest

from portable_fusions import compat
from portable_fusions.verify.gate import VERIFIED
from tests.support.checks import EAGER, assert_identical, calls

needs_fused_rms_norm = pytest.mark.skipif(
    compat.RELEASE < (2, 9), reason="eager has no fused RMSNorm"
)


def made_by(op, *args, **kwargs):
    """Holds a public op to its expression, and returns its calls."""
    with calls() as made:
        result = op(*args, **kwargs)
    assert_identical(result, EAGER[op](*args, **kwargs))
    return made


def assert_all_fused(made):
    """Kernels ran, and no step was left to eager."""
    [(kernel, reason)] = made
    assert kernel is not None, reason
    assert reason == VERIFIED


def assert_one_pass(made):
    """One kernel did every step."""
    assert_all_fused(made)
    assert "," not in made[0][0]


def assert_partly_fused(made, because):
    """Eager did a reduction or the projections, and kernels did the rest."""
    [(kernel, reason)] = made
    assert kernel is not None, reason
    assert reason.endswith(f": using {kernel}")
    assert because in reason
