"""What all kernels share: how they are declared, and how they find their elements and round."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice


def entry_point(function: Callable[..., None]) -> Any:
    """``triton.jit`` with no specialization on the values of arguments.

    A text is then one binary for each set of dtypes: the gate verifies the code that will run, and
    a new length compiles nothing. Alignment reaches the compiler through ``VECTOR`` instead.
    """
    parameters = inspect.signature(function).parameters.values()
    at_run_time = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=at_run_time)


@triton.jit
def vectors(BLOCK: tl.constexpr, program: tl.tensor) -> tl.tensor:
    """This program's part of a flat list."""
    return program.to(tl.uint32) * BLOCK + tl.arange(0, BLOCK).to(tl.uint32)


@triton.jit
def rows(BLOCK: tl.constexpr, program: tl.tensor, total: tl.tensor) -> tl.tensor:
    """This program's rows, from the last: those are what the kernel before left in the cache.

    Any beyond the first row repeat it, which spares every access a row mask.
    """
    return tl.maximum(total - 1 - (program * BLOCK + tl.arange(0, BLOCK)), 0).to(tl.uint32)


@triton.jit
def unravel(index: tl.tensor, sizes: tl.tuple, inverses: tl.tuple) -> tl.tuple:
    """An index's place along each axis, given the sizes of all axes but the first.

    Every load would wait for a division, so it multiplies by each size's ``layout.inverse``.
    """
    place: tl.tuple = ()
    for i in tl.static_range(len(sizes) - 1, -1, -1):
        wide, inverse = index.to(tl.uint64), inverses[i].to(tl.uint64)
        scaled = wide * (inverse >> 32) + (wide * inverse.to(tl.uint32).to(tl.uint64) >> 32)
        outer = (scaled >> 30).to(tl.uint32)
        place = (index - outer * sizes[i].to(tl.uint32),) + place  # noqa: RUF005 (no unpacking)
        index = outer
    return (index,) + place  # noqa: RUF005


# fmt: off
@triton.jit
def in_tile(
    tile: tl.tuple, height: tl.tensor, breadth: tl.tensor,
    BLOCK: tl.constexpr, ACROSS: tl.constexpr, DOWN: tl.constexpr,
) -> tl.tuple:
    """From a tile's place, those of its vectors and their mask. Each DOWN neighbours go down."""
    at = tl.arange(0, BLOCK).to(tl.uint32)
    row = tile[len(tile) - 2] * (BLOCK // ACROSS) + at // (DOWN * ACROSS) * DOWN + at % DOWN
    column = tile[len(tile) - 1] * ACROSS + at // DOWN % ACROSS
    place: tl.tuple = ()
    for i in tl.static_range(len(tile) - 2):
        place += (tile[i],)
    place += (row, column)
    return place, ((row < height.to(tl.uint32)) & (column < breadth.to(tl.uint32)))[:, None]
# fmt: on


@triton.jit
def _unsigned(stride: tl.tensor) -> tl.tensor:
    """None is negative. Knowing that, the compiler multiplies in one instruction, not three."""
    return tl.cast(stride, tl.uint32).to(tl.int64)


@triton.jit
def seek(base: tl.tensor, strides: tl.tuple, place: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """A column of pointers to ``place``. Strides count aligned vectors of VECTOR elements."""
    offset = place[0].to(tl.int64) * _unsigned(strides[0])
    for i in tl.static_range(1, len(strides)):
        offset += place[i].to(tl.int64) * _unsigned(strides[i])
    BITS: tl.constexpr = base.dtype.element_ty.primitive_bitwidth
    BYTES: tl.constexpr = VECTOR * ((BITS + 7) // 8)
    ALIGNMENT: tl.constexpr = BYTES if BYTES < 16 else 16  # in Triton 3.4, min gives no constant
    return tl.multiple_of(base + offset * VECTOR, ALIGNMENT)[:, None]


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
def looked_up(table: tl.tensor, x: tl.tensor) -> tl.tensor:
    """A function of a 16-bit value, from a table of eager's results."""
    index = x.to(table.dtype.element_ty).to(tl.uint16, bitcast=True).to(tl.int32)
    return tl.load(table + index).to(tl.float32)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """Eager's ``rsqrtf``: the hardware's, which flushes subnormals unless they are scaled up."""
    tiny = tl.abs(x) < 1.1754943508222875e-38
    root = libdevice.rsqrt(tl.where(tiny, x * 16777216.0, x))
    return tl.where(tiny, root * 4096.0, root)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
