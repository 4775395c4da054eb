"""NVIDIA. Tuned and run on Hopper."""

from __future__ import annotations

from portable_fusions.backends import portable
from portable_fusions.device import Device
from portable_fusions.kernels import layer_norm
from portable_fusions.kernels.common import Tuning
from portable_fusions.spec import Backend

POINTWISE = Tuning(block=256, warps=8, round_by_bits=False)
ROWWISE = Tuning(block=1, warps=4, round_by_bits=False)


def refusal(device: Device) -> str | None:
    if int(str(device.architecture).removeprefix("sm")) < 80:
        return f"Triton supports sm80 and later, and this GPU is {device.architecture}"
    return None


BACKEND = Backend(
    target="cuda",
    ladders=portable.ladders(
        POINTWISE,
        layer_norm_modulate=(layer_norm.one_pass(ROWWISE, threads=128, lanes=32),),
    ),
    refusal=refusal,
)
