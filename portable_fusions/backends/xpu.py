"""Intel. The orders follow torch-xpu-ops' ``LayerNormKernels.cpp``, ``GroupNormKernels.cpp`` and
``Reduce.h``.
"""

from __future__ import annotations

import functools
import math

from portable_fusions import compat
from portable_fusions.backends.registry import Registry
from portable_fusions.device import Device
from portable_fusions.kernels.orders import GroupOrder, NormOrder, SumOrder, group_orders
from portable_fusions.kernels.tuning import Tiling, Tuning

TILINGS = (Tiling(math.inf, columns=32, step=64, warps=8, stages=2),)


def registry(device: Device) -> Registry:
    threads = device.most_threads
    # Eager asks whether 8 x rows exceeds the hardware's threads, of which a unit mostly has 8.
    crowded_above = device.execution_units if compat.RELEASE >= (2, 14) else None
    norm = functools.partial(NormOrder, threads, 32, fits_width=True, crowded_above=crowded_above)
    layer_norms = [norm("hardware_rcp", hardware_reciprocal=True), norm("ieee_rcp")]
    order = SumOrder(
        threads,
        lanes=32,
        vectors_from=129,
        pairs_neighbours=True,
        counts_elements=True,
        shares_from=512,
        shared="neighbours",
        knows_strides=False,  # which depends on the compiled kernel's work-group limit
    )
    limits = min(threads, 1024), min(threads, 1024) // 2  # the compiled kernel's own may be lower
    is_recent = compat.RELEASE >= (2, 12)  # which has the hardware's reciprocal
    return Registry(
        # A lane has 64 registers, and Intel's Triton cuts a long tile up in shared memory.
        Tuning(
            block=128,
            warps=4,
            guard="bits",
            depth=1,
            held_bytes=48,
            span=1,
            ahead=8,
            most_values=48,
            tilings=TILINGS,
        ),
        layer_norms=tuple(layer_norms if is_recent else reversed(layer_norms)),
        rms_norms=(norm(),),
        group_norms=tuple(each for most in limits for each in _group_orders(most)),
        sums=(order,),
        libraries=("sycl", "libdevice") if device.vendor == "xpu" else ("libdevice",),
    )


def _group_orders(most: int) -> tuple[GroupOrder, ...]:
    blocks = *((size, size) for size in (32, 64, 128, 256)), (math.inf, most)
    return group_orders(blocks, lanes=32, pairs=True)
