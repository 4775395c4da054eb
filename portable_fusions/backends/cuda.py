"""NVIDIA. Tuned and run on Hopper."""

from __future__ import annotations

import math

import torch

from portable_fusions import compat
from portable_fusions.backends.registry import TABLE, Registry, Spelling
from portable_fusions.device import Device
from portable_fusions.kernels.orders import NormOrder, SumOrder, group_orders
from portable_fusions.kernels.tuning import Tiling, Tuning
from portable_fusions.spec import HALF_DTYPES, Unsupported

SPELLINGS = (
    # With the exact exp and division, SwiGLU is bound by arithmetic. bf16 hides this one's error.
    Spelling("silu", "{self} / (1.0 + tl.exp(-{self}))", (torch.bfloat16,)),
    # The part of a bf16 table that is in use stays in the cache, and is faster than any formula.
    Spelling("sigmoid", TABLE, (torch.bfloat16,)),
    Spelling("gelu", TABLE, (torch.bfloat16,)),
    Spelling("gelu", TABLE, HALF_DTYPES, {"approximate": "none"}),  # Triton has an older erf
)
_TANH = (
    'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{self}], tl.float32, True, 1)'
)
IN_PTX = (Spelling("tanh", _TANH, (torch.bfloat16,)),)  # on which another vendor's compiler aborts

NORM = NormOrder(threads=128, lanes=32)
SUM = SumOrder(threads=512, lanes=32)
SUM_BEFORE_2_10 = SumOrder(512, 32, vectors_from=129, pairs_neighbours=True, shared="down first")

TILINGS = (Tiling(math.inf, columns=32, step=128, warps=4, stages=4),)  # 80 KiB of shared memory
# A narrow result has fewer programs than the GPU has multiprocessors, so each must load more.
HOPPER_TILINGS = (
    Tiling(4224, columns=32, step=128, warps=4, stages=6, overlap=True),
    Tiling(math.inf, columns=32, step=128, warps=4, stages=4, overlap=True),
)


def registry(device: Device) -> Registry:
    if device.vendor == "cuda" and int(str(device.architecture).removeprefix("sm")) < 80:
        raise Unsupported(f"Triton supports sm80 and later, and this GPU is {device.architecture}")
    tilings = HOPPER_TILINGS if device.architecture == "sm90" else TILINGS
    return Registry(
        Tuning(block=128, warps=2, tilings=tilings),
        spellings=SPELLINGS + IN_PTX * (device.vendor == "cuda"),
        layer_norms=(NORM,),
        rms_norms=(NORM,),
        group_norms=group_orders(((511, 32), (math.inf, 512)), 32, fuses_shift=(False,)),
        sums=(SUM if compat.RELEASE >= (2, 10) else SUM_BEFORE_2_10,),
    )
