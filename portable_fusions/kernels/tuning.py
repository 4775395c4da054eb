"""What a vendor chooses for its kernels. None of it can change a bit."""

import math
from dataclasses import dataclass
from typing import Any, Literal

_MOST_THREADS = 512  # in one program. Some Intel GPUs allow no more, and no vendor over 1,024


@dataclass(frozen=True)
class Tiling:
    """For a gated MLP's N ``up_to`` this: a program's ``columns``, and its ``step`` along K.

    With ``overlap``, which needs sm90, it starts on its weights while the kernel before is ending.
    """

    up_to: float
    columns: int
    step: int
    warps: int
    stages: int
    overlap: bool = False


@dataclass(frozen=True)
class Tuning:
    """One program takes ``block`` 16-byte vectors: a flat one with a thread for each, and any
    other with ``warps`` of ``lanes`` threads.

    ``guard`` keeps a compiler from spoiling a rounding: see ``common.rounded``.
    """

    block: int
    warps: int
    lanes: int = 32
    guard: Literal["none", "sign", "bits"] = "none"
    depth: int = 2  # times as many elements go to a program of heads, which waits longer
    rows: int = 1  # to a program, where they are long
    held_bytes: int = 192  # of LayerNorm's row that a thread can keep in registers
    span: Literal[1, 2, 4, 8] = 4  # steps of LayerNorm's row that one access takes
    ahead: int = 32  # elements that each of GroupNorm's threads loads before it needs them
    most_values: float = math.inf  # that one thread of any other kernel can load and store at once
    # Two stages fit in the 64 KiB of shared memory that every supported GPU has.
    tilings: tuple[Tiling, ...] = (Tiling(math.inf, columns=32, step=128, warps=4, stages=2),)

    def warps_for(self, values: int, warps: int) -> int:
        """That many, or more if a program's ``values`` would not fit in their registers."""
        while not self.can_hold(values, warps) and warps * self.lanes < _MOST_THREADS:
            warps *= 2
        return warps

    def can_hold(self, values: int, warps: int) -> bool:
        return values <= self.most_values * min(warps * self.lanes, _MOST_THREADS)

    def options(self, warps: int | None = None) -> dict[str, Any]:
        """Launch options. Every vendor's Triton must know them: it refuses any other."""
        warps = max(1, min(warps or self.warps, _MOST_THREADS // self.lanes))
        # Contraction would turn multiply, round, add into one FMA and drop eager's rounding.
        return {"num_warps": warps, "enable_fp_fusion": False}
