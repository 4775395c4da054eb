"""Every op's ladder, built from what is particular to a vendor."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from portable_fusions.kernels import (
    append,
    half_rope,
    heads,
    layer_norm,
    linear,
    pointwise,
    residual_norm,
)
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.orders import MeanOrder, NormOrder
from portable_fusions.spec import Kernel

# Its two stages fit in the 64 KiB of shared memory that every supported GPU has.
_TILING = linear.Tiling(math.inf, columns=32, step=128, warps=4, stages=2)
_ACTIVATIONS = {
    "swiglu": (pointwise.glu, "silu"),
    "packed_swiglu": (pointwise.packed_glu, "silu"),
    "geglu": (pointwise.glu, "gelu"),
    "gelu_tanh": (pointwise.gelu_tanh, "gelu"),
}
_PRODUCTS = {
    "linear_swiglu": "swiglu",
    "packed_linear_swiglu": "packed_swiglu",
    "linear_geglu": "geglu",
}
_LAYER_NORMS = ("layer_norm_modulate", "layer_norm_modulate_fp32")
_FUSED_RMS_NORMS = {"rms_norm": "none", "rms_norm_rope": "full"}
_SPELLED_RMS_NORMS = {
    "cast_rms_norm": ("cast", "none"),
    "cast_rms_norm_complex_rope": ("cast", "complex"),
    "llama_rms_norm": ("cast", "none"),
    "gemma_rms_norm": ("offset", "none"),
}


@dataclass(frozen=True)
class Profile:
    """What differs between vendors. Orders are candidates, likeliest first: the gate chooses.

    With no ``rms_norms``, eager's RMSNorm is taken to be spelled out with ``mean``.
    """

    tuning: Tuning
    layer_norms: tuple[NormOrder, ...] = ()
    rms_norms: tuple[NormOrder, ...] = ()
    means: tuple[MeanOrder, ...] = ()
    tilings: tuple[linear.Tiling, ...] = (_TILING,)
    quick_silu: bool = False
    sycl_math: bool = False


def build(profile: Profile) -> dict[str, tuple[Kernel, ...]]:
    """Each op's kernels, fastest first. A kernel's name begins with its op's."""
    result: dict[str, tuple[Kernel, ...]] = {}
    for kernel in (
        *_one_pass(profile),
        *_activations_and_products(profile),
        *_portable(profile.tuning),
    ):
        op = kernel.rung.partition(".")[0]
        result[op] = (*result.get(op, ()), kernel)
    return {op: _with_rivals_marked(ladder) for op, ladder in result.items()}


def _with_rivals_marked(ladder: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    pairs = itertools.pairwise(ladder)
    return *(dataclasses.replace(a, has_rival=a.rung == b.rung) for a, b in pairs), ladder[-1]


def _one_pass(profile: Profile) -> Iterator[Kernel]:
    tuning = profile.tuning
    for op in (*_LAYER_NORMS, "residual_layer_norm_modulate"):
        yield from (layer_norm.one_pass(op, tuning, order) for order in profile.layer_norms)
    for op, turn in _FUSED_RMS_NORMS.items():
        for order in profile.rms_norms or profile.means:
            yield heads.one_pass(op, tuning, "fused", turn, order)
    for op, steps in _SPELLED_RMS_NORMS.items():
        yield from (heads.one_pass(op, tuning, *steps, order) for order in profile.means)
    for op, norm in {
        "residual_llama_rms_norm": "cast",
        "residual_gemma_rms_norm": "offset",
    }.items():
        yield from (residual_norm.one_pass(op, tuning, norm, order) for order in profile.means)


def _activations_and_products(profile: Profile) -> Iterator[Kernel]:
    tuning, tilings = profile.tuning, profile.tilings

    def candidates(make: Callable[[str], Kernel], act: str) -> Iterator[Kernel]:
        if profile.sycl_math:
            kernel = make(f"sycl {act}")
            yield dataclasses.replace(kernel, name=f"{kernel.name}:sycl")
        yield make(act)

    for op, (source, act) in _ACTIVATIONS.items():
        if profile.quick_silu and act == "silu":
            yield pointwise.quick_silu(op, source, tuning)
        yield from candidates(partial(pointwise.activation, op, source, tuning), act)
    for op, then in _PRODUCTS.items():
        source, act = _ACTIVATIONS[then]
        yield from candidates(partial(linear.one_launch, op, tuning, tilings), act)
        yield from candidates(partial(linear.after_blas, op, source, tuning), act)
    yield linear.three_products("linear_qkv", tuning, tilings)


def _portable(tuning: Tuning) -> tuple[Kernel, ...]:
    """The other rungs that need no knowledge of a vendor's eager kernels."""
    return (
        pointwise.kernel("gated_residual", pointwise.gated_residual, tuning),
        pointwise.kernel("gated_residual_fp32", pointwise.gated_residual, tuning),
        pointwise.kernel("modulate", pointwise.modulate, tuning),
        pointwise.kernel("copy", pointwise.copy, tuning),
        *(layer_norm.two_pass(op, tuning) for op in _LAYER_NORMS),
        heads.rotation("rope", tuning, "full"),
        heads.rotation("strided_rope", tuning, "strided"),
        heads.rotation("complex_rope", tuning, "complex"),
        heads.two_pass("rms_norm_rope", tuning),
        *(heads.mean_two_pass(op, tuning, *steps) for op, steps in _SPELLED_RMS_NORMS.items()),
        half_rope.kernel("half_rope", tuning),
        half_rope.kernel("partial_half_rope", tuning),
        append.kernel("append_keys_values", tuning),
    )
