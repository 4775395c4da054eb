"""AMD. The orders follow PyTorch's ``layer_norm_kernel.cu``, ``group_norm_kernel.cu`` and
``Reduce.cuh``.

A build flag chooses LayerNorm's reciprocal and the compiler places its FMAs, so no version number
settles those.
"""

from __future__ import annotations

import dataclasses
import functools
import math

from portable_fusions import compat
from portable_fusions.backends.registry import Registry
from portable_fusions.device import Device
from portable_fusions.kernels.orders import NormOrder, SumOrder, group_orders
from portable_fusions.kernels.tuning import Tuning


def registry(device: Device) -> Registry:
    lanes = 32 if str(device.architecture).startswith("gfx1") else 64
    norm = functools.partial(NormOrder, 256, lanes, swaps_across_waves=True)
    layer_norms = [norm("hardware_rcp", hardware_reciprocal=True), norm("ieee_rcp")]
    if device.architecture == "gfx90a":  # which recent sources exempt from the flag
        layer_norms.reverse()
    rms_norms = [norm()]
    if lanes == 64:  # clang tends to pack LayerNorm's products in pairs there, which rounds them
        layer_norms = [*map(_without_fma, layer_norms), *layer_norms]
        rms_norms = [norm("fma"), norm("no_fma", rounds_squares=True)]

    order = functools.partial(SumOrder, 512, lanes, pairs_neighbours=True)
    sums = [order()]
    if compat.RELEASE < (2, 11):  # below 100 compute units, a block never shared a row
        sums = [order("shared"), order("unshared", shared="never")]
    if compat.RELEASE < (2, 10):
        sums.insert(0, order("down_first", vectors_from=129, shared="down first"))

    return Registry(
        Tuning(block=4 * lanes, warps=4, lanes=lanes, guard="sign"),
        layer_norms=tuple(layer_norms),
        rms_norms=tuple(rms_norms),
        group_norms=group_orders(((511, lanes), (math.inf, 512)), lanes),
        sums=tuple(sums),
    )


def _without_fma(order: NormOrder) -> NormOrder:
    return dataclasses.replace(order, name=f"{order.name}_no_fma", rounds_squares=True)
