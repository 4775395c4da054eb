"""NVIDIA. Tuned and run on Hopper."""

from __future__ import annotations

import math

import torch

from portable_fusions import compat
from portable_fusions.backends import portable
from portable_fusions.device import Device
from portable_fusions.kernels import heads, layer_norm, pointwise
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.linear import Tiling
from portable_fusions.spec import Backend, Kernel

POINTWISE = Tuning(block=128, warps=2, round_by_bits=False)
ROWWISE = Tuning(block=1, warps=4, round_by_bits=False)
TILINGS = (Tiling(math.inf, columns=32, step=128, warps=4, stages=4),)  # 80 KiB of shared memory
# A narrow result has fewer programs than the GPU has multiprocessors, so each must load more.
HOPPER_TILINGS = (
    Tiling(4224, columns=32, step=128, warps=4, stages=6, overlap=True),
    Tiling(math.inf, columns=32, step=128, warps=4, stages=4, overlap=True),
)


def refusal(device: Device) -> str | None:
    if int(str(device.architecture).removeprefix("sm")) < 80:
        return f"Triton supports sm80 and later, and this GPU is {device.architecture}"
    return None


def ladders(
    flat: Tuning = POINTWISE, rowwise: Tuning = ROWWISE, tilings: tuple[Tiling, ...] = TILINGS
) -> dict[str, tuple[Kernel, ...]]:
    order = {"threads": 128, "lanes": 32}  # of eager's LayerNorm and its fused RMSNorm
    own = [
        pointwise.quick_silu("swiglu", pointwise.glu, flat),
        pointwise.quick_silu("packed_swiglu", pointwise.packed_glu, flat),
        layer_norm.one_pass("layer_norm_modulate", rowwise, **order),
        layer_norm.one_pass("layer_norm_modulate_fp32", rowwise, **order),
        layer_norm.one_pass("residual_layer_norm_modulate", rowwise, **order),
    ]
    if compat.HAS_FUSED_RMS_NORM:
        own += [
            heads.one_pass("rms_norm", flat, "none", **order),
            heads.one_pass("rms_norm_rope", flat, "full", **order),
        ]
    if torch.__version__ >= "2.10":  # where mean took its present order
        own += [
            heads.mean_one_pass("cast_rms_norm", flat, "cast", "none", lanes=32),
            heads.mean_one_pass("cast_rms_norm_complex_rope", flat, "cast", "complex", lanes=32),
            heads.mean_one_pass("llama_rms_norm", flat, "cast", "none", lanes=32),
            heads.mean_one_pass("gemma_rms_norm", flat, "offset", "none", lanes=32),
        ]
    return portable.ladders(flat, *own, tilings=tilings)


HOPPER = Backend(target="cuda", ladders=ladders(tilings=HOPPER_TILINGS))
BACKEND = Backend(target="cuda", ladders=ladders(), refusal=refusal, tuned={"sm90": HOPPER})
