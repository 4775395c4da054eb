"""The rungs that need no knowledge of a vendor's eager kernels, and so serve every vendor."""

from __future__ import annotations

from portable_fusions.kernels import layer_norm, pointwise
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Kernel


def ladders(tuning: Tuning, **above: tuple[Kernel, ...]) -> dict[str, tuple[Kernel, ...]]:
    """Each op's portable kernel, below the vendor's own kernels for that op."""
    portable = {
        "swiglu": pointwise.kernel(pointwise.swiglu, tuning, QUICK=False),
        "packed_swiglu": pointwise.kernel(pointwise.packed_swiglu, tuning, QUICK=False),
        "gated_residual": pointwise.kernel(pointwise.gated_residual, tuning),
        "layer_norm_modulate": layer_norm.two_pass(tuning),
    }
    return {op: (*above.get(op, ()), kernel) for op, kernel in portable.items()}
