"""NVIDIA. Tuned and run on Hopper."""

from __future__ import annotations

import torch

from portable_fusions import compat
from portable_fusions.backends import portable
from portable_fusions.device import Device
from portable_fusions.kernels import heads, layer_norm, pointwise
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Backend, Kernel

POINTWISE = Tuning(block=128, warps=2, round_by_bits=False)
ROWWISE = Tuning(block=1, warps=4, round_by_bits=False)


def refusal(device: Device) -> str | None:
    if int(str(device.architecture).removeprefix("sm")) < 80:
        return f"Triton supports sm80 and later, and this GPU is {device.architecture}"
    return None


def ladders(flat: Tuning = POINTWISE, rowwise: Tuning = ROWWISE) -> dict[str, tuple[Kernel, ...]]:
    order = {"threads": 128, "lanes": 32}  # of eager's LayerNorm and its fused RMSNorm
    own = [
        pointwise.quick_silu(pointwise.swiglu, flat),
        pointwise.quick_silu(pointwise.packed_swiglu, flat),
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
            heads.cast_one_pass("cast_rms_norm", flat, "none", lanes=32),
            heads.cast_one_pass("cast_rms_norm_complex_rope", flat, "complex", lanes=32),
        ]
    return portable.ladders(flat, *own)


BACKEND = Backend(target="cuda", ladders=ladders(), refusal=refusal)
