"""The rungs that need no knowledge of a vendor's eager kernels, and so serve every vendor."""

from __future__ import annotations

from portable_fusions.kernels import heads, layer_norm, pointwise
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Kernel


def ladders(flat: Tuning, *above: Kernel) -> dict[str, tuple[Kernel, ...]]:
    """Each op's portable kernel, below the vendor's own. A kernel's name begins with its op's."""
    kernels = (
        *above,
        pointwise.kernel("swiglu", pointwise.swiglu, flat, QUICK=False),
        pointwise.kernel("packed_swiglu", pointwise.packed_swiglu, flat, QUICK=False),
        pointwise.kernel("gated_residual", pointwise.gated_residual, flat),
        pointwise.kernel("gated_residual_fp32", pointwise.gated_residual, flat),
        pointwise.kernel("modulate", pointwise.modulate, flat),
        pointwise.kernel("gelu_tanh", pointwise.gelu_tanh, flat),
        pointwise.kernel("copy", pointwise.copy, flat),
        layer_norm.two_pass("layer_norm_modulate", flat),
        layer_norm.two_pass("layer_norm_modulate_fp32", flat),
        heads.rotation("rope", flat, "full"),
        heads.rotation("strided_rope", flat, "strided"),
        heads.rotation("complex_rope", flat, "complex"),
        heads.two_pass("rms_norm_rope", flat),
        heads.cast_two_pass("cast_rms_norm", flat, "none"),
        heads.cast_two_pass("cast_rms_norm_complex_rope", flat, "complex"),
    )
    result: dict[str, tuple[Kernel, ...]] = {}
    for kernel in kernels:
        op = kernel.name.partition(".")[0]
        result[op] = (*result.get(op, ()), kernel)
    return result
