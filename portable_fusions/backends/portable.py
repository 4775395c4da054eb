"""The rungs that need no knowledge of a vendor's eager kernels, and so serve every vendor."""

from __future__ import annotations

import math

from portable_fusions.kernels import half_rope, heads, layer_norm, linear, pointwise
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Kernel

# Its two stages fit in the 64 KiB of shared memory that every supported GPU has.
TILINGS = (linear.Tiling(math.inf, columns=32, step=128, warps=4, stages=2),)


def ladders(
    flat: Tuning, *above: Kernel, tilings: tuple[linear.Tiling, ...] = TILINGS
) -> dict[str, tuple[Kernel, ...]]:
    """Each op's portable kernel, below the vendor's own. A kernel's name begins with its op's."""
    kernels = (
        *above,
        pointwise.kernel("swiglu", pointwise.glu, flat, ACT="silu"),
        pointwise.kernel("packed_swiglu", pointwise.packed_glu, flat, ACT="silu"),
        pointwise.kernel("geglu", pointwise.glu, flat, ACT="gelu"),
        linear.one_launch("linear_swiglu", "silu", flat, *tilings),
        linear.one_launch("packed_linear_swiglu", "silu", flat, *tilings),
        linear.one_launch("linear_geglu", "gelu", flat, *tilings),
        linear.after_blas("linear_swiglu", "silu", pointwise.glu, flat),
        linear.after_blas("packed_linear_swiglu", "silu", pointwise.packed_glu, flat),
        linear.after_blas("linear_geglu", "gelu", pointwise.glu, flat),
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
        heads.mean_two_pass("cast_rms_norm", flat, "cast", "none"),
        heads.mean_two_pass("cast_rms_norm_complex_rope", flat, "cast", "complex"),
        heads.mean_two_pass("llama_rms_norm", flat, "cast", "none"),
        heads.mean_two_pass("gemma_rms_norm", flat, "offset", "none"),
        half_rope.kernel("half_rope", flat),
        half_rope.kernel("partial_half_rope", flat),
    )
    result: dict[str, tuple[Kernel, ...]] = {}
    for kernel in kernels:
        op = kernel.name.partition(".")[0]
        result[op] = (*result.get(op, ()), kernel)
    return result
