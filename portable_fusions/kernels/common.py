"""What all kernels share: how they are declared and tuned, and how they load, round and store."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from portable_fusions.spec import Unsupported


@dataclass(frozen=True)
class Tuning:
    """What a vendor chooses for a kernel.

    ``block`` is one program's work: rows for LayerNorm, and otherwise 16-byte vectors.
    ``round_by_bits`` is for compilers that do not keep a plain cast: see :func:`rounded`.
    """

    block: int
    warps: int
    round_by_bits: bool

    def constants(self, vector: int) -> dict[str, Any]:
        """The compile-time parameters that every kernel has."""
        return {"VECTOR": vector, "BLOCK": self.block, "BY_BITS": self.round_by_bits}

    @property
    def options(self) -> dict[str, Any]:
        # Contraction would turn multiply, round, add into one FMA and drop eager's rounding.
        return {"num_warps": self.warps, "enable_fp_fusion": False}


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
def rounded(x: tl.tensor, DTYPE: tl.constexpr, BY_BITS: tl.constexpr) -> tl.tensor:
    """r(x): round fp32 to the nearest DTYPE value, ties to even. The result stays fp32.

    Intel's compiler deletes a bf16 round trip, and AMD's folds an fp16 cast into the product
    before it, which turns -0 into +0. Neither happens ``BY_BITS``.
    """
    if BY_BITS and DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = tl.where(x != x, x, bits.to(tl.float32, bitcast=True))
    elif BY_BITS and DTYPE == tl.float16:
        sign = (x.to(tl.uint32, bitcast=True) >> 31 << 15).to(tl.uint16)
        half = x.to(tl.float16).to(tl.uint16, bitcast=True) | sign
        result = half.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        result = x.to(DTYPE).to(tl.float32)
    return result


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load and widen: all arithmetic is fp32, as eager's is."""
    return tl.load(pointers, mask).to(tl.float32)


@triton.jit
def load_once(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load what is not needed again, so that the cache keeps the result for the next kernel."""
    return tl.load(pointers, mask, eviction_policy="evict_first").to(tl.float32)
