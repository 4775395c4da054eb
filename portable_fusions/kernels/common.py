"""What all kernels share: how they are declared and tuned, and how they load, round and store."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import triton
import triton.language as tl

from portable_fusions.spec import Unsupported

_MOST_THREADS = 512  # in one program. Some Intel GPUs allow no more, and no vendor over 1,024


@dataclass(frozen=True)
class Tuning:
    """What a vendor chooses for its kernels.

    One program takes ``block`` 16-byte vectors with ``warps`` of ``lanes`` threads. ``guard`` keeps
    a compiler from spoiling a rounding: see :func:`rounded`.
    """

    block: int
    warps: int
    lanes: int = 32
    guard: Literal["none", "sign", "bits"] = "none"
    depth: int = 2  # times as many elements go to a program of heads, which waits longer
    rows: int = 1  # to a program of LayerNorm
    held_bytes: int = 192  # of LayerNorm's row that a thread can keep in registers
    span: Literal[1, 2, 4, 8] = 4  # steps of LayerNorm's row that one access takes

    def constants(self, vector: int) -> dict[str, Any]:
        """The compile-time parameters that every kernel has."""
        return {"VECTOR": vector, "BLOCK": self.block, "GUARD": self.guard}

    def options(self, warps: int | None = None) -> dict[str, Any]:
        """Launch options. Every vendor's Triton must know them: it refuses any other."""
        warps = max(1, min(warps or self.warps, _MOST_THREADS // self.lanes))
        # Contraction would turn multiply, round, add into one FMA and drop eager's rounding.
        return {"num_warps": warps, "enable_fp_fusion": False}


def entry_point(function: Callable[..., None]) -> Any:
    """``triton.jit`` with no specialization on the values of arguments.

    A signature is then exactly one binary: the gate verifies the code that will run, and a new
    sequence length compiles nothing. Alignment reaches the compiler through ``VECTOR`` instead.
    """
    parameters = inspect.signature(function).parameters.values()
    at_run_time = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=at_run_time)


def as_int32(*numbers: int) -> tuple[int, ...]:
    """Counts and strides travel as 32 bits; the offsets made from them have 64."""
    if max(numbers) >= 2**31:
        raise Unsupported("a count or a stride needs more than 31 bits")
    return numbers


@triton.jit
def seek(
    base: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    place: tl.tuple,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """A column of pointers to the vectors at ``place``: batch, row, and vector within the row."""
    batch, row, column = place
    vectors = batch.to(tl.int64) * batch_stride + row.to(tl.int64) * row_stride + column
    BYTES: tl.constexpr = VECTOR * base.dtype.element_ty.primitive_bitwidth // 8
    ALIGNMENT: tl.constexpr = BYTES if BYTES < 16 else 16  # in Triton 3.4, min gives no constant
    return tl.multiple_of(base + vectors * VECTOR, ALIGNMENT)[:, None]


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr, GUARD: tl.constexpr) -> tl.tensor:
    """r(x): round fp32 to the nearest DTYPE value, ties to even. The result stays fp32.

    GUARD "sign" is for AMD's compiler, which folds an fp16 cast into the product before it and so
    turns -0 into +0. "bits" is also for Intel's, which deletes a bf16 round trip and, from Triton
    3.5 to 3.7.1, contracts a product into the next sum whatever the launch options say.
    """
    if GUARD == "bits" and DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(x != x, x, bits.to(tl.float32, bitcast=True))
    elif GUARD == "bits" and DTYPE == tl.float32:
        # Making a NaN quiet changes nothing, but puts an integer step between a product and a sum.
        bits = x.to(tl.uint32, bitcast=True) | (x != x).to(tl.uint32) << 22
        result = bits.to(tl.float32, bitcast=True)
    elif GUARD != "none" and DTYPE == tl.float16:
        sign = (x.to(tl.uint32, bitcast=True) >> 31 << 15).to(tl.uint16)
        half = x.to(tl.float16).to(tl.uint16, bitcast=True) | sign
        result = half.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        result = x.to(DTYPE).to(tl.float32)
    return result


@triton.jit
def times(a: tl.tensor, b: tl.tensor, GUARD: tl.constexpr) -> tl.tensor:
    """An fp32 product that is rounded before anything is added to it."""
    return rounded(a * b, tl.float32, GUARD)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load and widen: all arithmetic is fp32, as eager's is."""
    return tl.load(pointers, mask).to(tl.float32)


@triton.jit
def load_once(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load what is not needed again, so that the cache keeps the result for the next kernel."""
    return tl.load(pointers, mask, eviction_policy="evict_first").to(tl.float32)
