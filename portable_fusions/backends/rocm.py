"""AMD. The orders follow PyTorch's ``layer_norm_kernel.cu`` and ``Reduce.cuh``.

A build flag chooses LayerNorm's reciprocal and the compiler places its FMAs, so no version number
settles those.
"""

from __future__ import annotations

import dataclasses
import functools

from portable_fusions import compat
from portable_fusions.backends.ladders import Profile
from portable_fusions.device import Device
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.orders import MeanOrder, NormOrder


def profile(device: Device) -> Profile:
    lanes = 32 if str(device.architecture).startswith("gfx1") else 64
    norm = functools.partial(NormOrder, 256, lanes, swaps_across_waves=True)
    layer_norms = [norm("hardware_rcp", hardware_reciprocal=True), norm("ieee_rcp")]
    if device.architecture == "gfx90a":  # which recent sources exempt from the flag
        layer_norms.reverse()
    rms_norms = [norm()]
    if lanes == 64:  # clang tends to pack LayerNorm's products in pairs there, which rounds them
        layer_norms = [*map(_without_fma, layer_norms), *layer_norms]
        rms_norms = [norm("fma"), norm("no_fma", rounds_squares=True)]

    mean = functools.partial(MeanOrder, 512, lanes, pairs_neighbours=True)
    means = [mean()]
    if compat.RELEASE < (2, 11):  # below 100 compute units, a block never shared a row
        means = [mean("shared"), mean("unshared", shared="never")]
    if compat.RELEASE < (2, 10):
        means.insert(0, mean("down_first", fours_from=129, shared="down first"))

    return Profile(
        Tuning(block=4 * lanes, warps=4, lanes=lanes, guard="sign"),
        layer_norms=tuple(layer_norms),
        rms_norms=tuple(rms_norms) if compat.HAS_FUSED_RMS_NORM else (),
        means=tuple(means),
    )


def _without_fma(order: NormOrder) -> NormOrder:
    return dataclasses.replace(order, name=f"{order.name}_no_fma", rounds_squares=True)
