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
    return int(_count(a, b))


def _count(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.numel() <= _CHUNK:
        return ((as_integers(a) != as_integers(b)) & ~(a.isnan() & b.isnan())).sum()
    axis = a.shape.index(max(a.shape))
    halves = zip(a.chunk(2, axis), b.chunk(2, axis), strict=True)
    first, second = (_count(*pair) for pair in halves)
    return first + second
