"""A plug-in with its own kernel for ``pf.gated_residual``: ``pip install examples/plugin``."""

from typing import Any

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def multiply_add(
    out: tl.tensor,
    x: tl.tensor,
    gate: tl.tensor,
    update: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    product = tl.load(gate + index, inside).to(tl.float32) * tl.load(update + index, inside).to(
        tl.float32
    )
    product = product.to(out.dtype.element_ty)  # eager rounds here, and the check would notice
    total = tl.load(x + index, inside).to(tl.float32) + product.to(tl.float32)
    tl.store(out + index, total.to(out.dtype.element_ty), inside)


def gated_residual(x: torch.Tensor, gate: torch.Tensor, update: torch.Tensor) -> Any:
    are_alike = all((each.shape, each.dtype) == (x.shape, x.dtype) for each in (gate, update))
    are_dense = all(each.is_contiguous() for each in (x, gate, update))
    if not (are_alike and are_dense and x.numel() < 2**31):
        return NotImplemented  # the library's own kernel takes the call
    out, programs = torch.empty_like(x), triton.cdiv(x.numel(), BLOCK)
    multiply_add[(programs,)](out, x, gate, update, x.numel(), BLOCK, enable_fp_fusion=False)
    return out


KERNELS = {"gated_residual": gated_residual}
