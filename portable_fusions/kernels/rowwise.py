"""What the kernels that work on whole rows share."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from portable_fusions.spec import Unsupported, View

NO_STATISTICS = torch.empty(0, dtype=torch.float32, device="cpu")  # a null pointer of that type


def check_groups_of_four(width: int, widest: int, **operands: View) -> None:
    """Eager's norms sum in another order unless they can read four elements at a time."""
    if width % 4:
        raise Unsupported(f"width {width} is not a multiple of 4")
    for name, view in operands.items():
        if view.alignment < 4 * view.dtype.itemsize:
            raise Unsupported(f"{name} does not start on a multiple of 4 elements")
    if width > widest:
        raise Unsupported(f"width {width} is above {widest}")


@triton.jit
def lines(total: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's rows, from the last: those are what the kernel before left in the cache.

    Any beyond the first row repeat it, which spares every access a row mask.
    """
    return tl.maximum(total - 1 - (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)), 0)


@triton.jit
def places(line: tl.tensor, rows: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """Each line's batch, row and head, where lines go through a row's heads first."""
    token = line.to(tl.uint32) // heads.to(tl.uint32)
    batch = token // rows.to(tl.uint32)
    head = (line.to(tl.uint32) - token * heads.to(tl.uint32)).to(tl.int64)
    return batch, token - batch * rows.to(tl.uint32), head


@triton.jit
def quarters(tile: tl.tensor) -> tl.tuple:
    """Each row's first, second, third and fourth of every four elements: one eager thread's."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, FMA: tl.constexpr) -> tl.tensor:
    return tl.fma(a, b, total) if FMA else total + a * b


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    """Eager's ``rsqrtf``: the hardware's, which flushes subnormals unless they are scaled up."""
    tiny = tl.abs(x) < 1.1754943508222875e-38
    root = libdevice.rsqrt(tl.where(tiny, x * 16777216.0, x))
    return tl.where(tiny, root * 4096.0, root)
