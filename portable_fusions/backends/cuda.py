"""NVIDIA. Tuned and run on Hopper."""

from __future__ import annotations

import math

from portable_fusions import compat
from portable_fusions.backends.ladders import Profile
from portable_fusions.device import Device
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.linear import Tiling
from portable_fusions.kernels.orders import MeanOrder, NormOrder
from portable_fusions.spec import Unsupported

NORM = NormOrder(threads=128, lanes=32)
MEAN = MeanOrder(threads=512, lanes=32)
MEAN_BEFORE_2_10 = MeanOrder(512, 32, fours_from=129, pairs_neighbours=True, shared="down first")

TILINGS = (Tiling(math.inf, columns=32, step=128, warps=4, stages=4),)  # 80 KiB of shared memory
# A narrow result has fewer programs than the GPU has multiprocessors, so each must load more.
HOPPER_TILINGS = (
    Tiling(4224, columns=32, step=128, warps=4, stages=6, overlap=True),
    Tiling(math.inf, columns=32, step=128, warps=4, stages=4, overlap=True),
)


def profile(device: Device) -> Profile:
    if device.vendor == "cuda" and int(str(device.architecture).removeprefix("sm")) < 80:
        raise Unsupported(f"Triton supports sm80 and later, and this GPU is {device.architecture}")
    return Profile(
        Tuning(block=128, warps=2),
        layer_norms=(NORM,),
        rms_norms=(NORM,) if compat.HAS_FUSED_RMS_NORM else (),
        means=(MEAN if compat.RELEASE >= (2, 10) else MEAN_BEFORE_2_10,),
        tilings=HOPPER_TILINGS if device.architecture == "sm90" else TILINGS,
        quick_silu=True,
    )
