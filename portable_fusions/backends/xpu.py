"""Intel. The orders follow torch-xpu-ops' ``LayerNormKernels.cpp`` and ``Reduce.h``."""

from __future__ import annotations

import functools
import math

from portable_fusions import compat
from portable_fusions.backends.ladders import Profile
from portable_fusions.device import Device
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.linear import Tiling
from portable_fusions.kernels.orders import MeanOrder, NormOrder

TILINGS = (Tiling(math.inf, columns=32, step=64, warps=8, stages=2),)


def profile(device: Device) -> Profile:
    threads = device.most_threads
    # Eager asks whether 8 x rows exceeds the hardware's threads, of which a unit mostly has 8.
    crowded_above = device.execution_units if compat.RELEASE >= (2, 14) else None
    norm = functools.partial(NormOrder, threads, 32, fits_width=True, crowded_above=crowded_above)
    layer_norms = [norm("hardware_rcp", hardware_reciprocal=True), norm("ieee_rcp")]
    mean = MeanOrder(
        threads,
        lanes=32,
        fours_from=129,
        pairs_neighbours=True,
        counts_elements=True,
        shares_from=512,
        shared="neighbours",
    )
    is_recent = compat.RELEASE >= (2, 12)  # the hardware's reciprocal, and a fused RMSNorm
    return Profile(
        # A lane has 64 registers, and Intel's Triton cuts a long tile up in shared memory.
        Tuning(block=128, warps=4, guard="bits", depth=1, held_bytes=48, span=1),
        layer_norms=tuple(layer_norms if is_recent else reversed(layer_norms)),
        rms_norms=(norm(),) if is_recent else (),
        means=(mean,),
        tilings=TILINGS,
        sycl_math=device.vendor == "xpu",  # no other compiler must meet it
    )
