"""Finds the calls on DTensors that each rank can make on its own shard, with no communication."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.spec import Shape, Tensors, Unsupported

Join = Callable[[torch.Tensor], torch.Tensor]


class Sharding(NamedTuple):
    """An op's result ``shape`` from its operands', and whether a rank must hold ``whole_rows``."""

    shape: Callable[..., Shape]
    whole_rows: bool


def localise(op: Sharding, tensors: Tensors) -> tuple[Tensors, Join] | None:
    """The local operands and a function that makes their result a DTensor, or else None.

    The answer follows from shapes and placements alone, so it is the same on every rank.
    """
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    operands: tuple[Any, ...] = tensors
    if any(type(each) is not kind for each in operands):
        return None
    first = operands[0]
    try:
        shape = op.shape(*(tuple(each.shape) for each in operands))
    except Unsupported:
        return None
    if len(shape) != first.ndim or not all(_follows(op, each, first, shape) for each in operands):
        return None

    def join(local: torch.Tensor) -> torch.Tensor:
        whole = {"shape": torch.Size(shape), "stride": layout.dense(shape, local.dtype).strides}
        return first.from_local(local, first.device_mesh, first.placements, **whole)  # type: ignore[no-any-return]

    return tuple(each.to_local() for each in operands), join


def _follows(op: Sharding, operand: Any, first: Any, shape: tuple[int, ...]) -> bool:
    """Whether the operand is cut as the result is to be, or is whole and broadcasts there."""
    if operand.device_mesh != first.device_mesh or (
        operand.requires_grad and torch.is_grad_enabled()
    ):
        return False
    if not layout.is_row_major(operand.shape, operand.stride()):
        return False
    for own, leading in zip(operand.placements, first.placements, strict=True):
        axis = _axis(leading, first)
        if axis is None:
            fits = leading.is_replicate() and own.is_replicate()
        elif axis == -1 and op.whole_rows:
            fits = False
        elif operand.ndim < -axis or operand.shape[axis] == 1:
            fits = own.is_replicate()
        else:
            fits = _axis(own, operand) == axis and operand.shape[axis] == shape[axis]
        if not fits:
            return False
    return True


def _axis(placement: Any, tensor: Any) -> int | None:
    """Which axis it cuts into contiguous shards, from the end."""
    is_cut = type(placement).__name__ == "Shard"
    return placement.dim % tensor.ndim - tensor.ndim if is_cut else None
