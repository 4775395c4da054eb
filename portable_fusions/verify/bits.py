"""Comparing tensors bit for bit: the sign of zero counts, and NaNs compare by position."""

from __future__ import annotations

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20  # elements compared at once, so that temporaries stay small


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def are_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    """In shape, dtype and bits."""
    return (a.shape, a.dtype) == (b.shape, b.dtype) and not count_differences(a, b)


def count_differences(a: torch.Tensor, b: torch.Tensor) -> int:
    """How many elements differ between two tensors of one shape and dtype."""
    if a.is_complex():
        a, b = torch.view_as_real(a), torch.view_as_real(b)
    return int(_count(a, b))


def spoiled(expected: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
    """Make the scratch tensor wrong everywhere: the allocator may hand back a right answer."""
    torch.bitwise_xor(as_integers(expected), 1, out=as_integers(scratch))
    return scratch.masked_fill_(expected.isnan(), 0) if expected.is_floating_point() else scratch


def _count(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.numel() <= _CHUNK:
        return ((as_integers(a) != as_integers(b)) & ~(a.isnan() & b.isnan())).sum()
    axis = a.shape.index(max(a.shape))
    halves = zip(a.chunk(2, axis), b.chunk(2, axis), strict=True)
    first, second = (_count(*pair) for pair in halves)
    return first + second
