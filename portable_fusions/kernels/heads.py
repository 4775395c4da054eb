"""Attention heads and other rows: an RMSNorm, a rotation of adjacent pairs, or both.

One kernel serves every pairing. It addresses three outer axes, so heads are read where a packed
projection left them and written where a concatenation wants them. r() rounds to the dtype of x.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from portable_fusions.kernels.common import (
    Tuning,
    as_int32,
    entry_point,
    load,
    rounded,
    seek,
    times,
)
from portable_fusions.kernels.orders import MeanOrder, NormOrder, factor_of_mean
from portable_fusions.kernels.rowwise import (
    NO_STATISTICS,
    check_groups_of_four,
    lines,
    places,
    rsqrt,
)
from portable_fusions.kernels.squares import NARROW, as_fused_norm, as_mean
from portable_fusions.layout import NOT_DENSE, as_rows, dense
from portable_fusions.spec import (
    Arguments,
    Call,
    Kernel,
    Launch,
    Scalars,
    Tensors,
    Unsupported,
    View,
)

WIDEST_ROW = 8192  # a row is one tile
Operand = TypeVar("Operand", torch.Tensor, View)
Summing = tuple[dict[str, Any], tuple[range, ...]]  # the kernel's constants, and the launch's facts
_TREE = ("THREADS", "ACROSS", "PAIRED", "FOURS")
_NO_NORM = (0.0, 0.0, 0)  # eps, factor and record, where the kernel sums nothing


@triton.jit
def pairs(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


# fmt: off
@triton.jit
def rotated(
    tile: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor,
    TURN: tl.constexpr, GUARD: tl.constexpr,
) -> tl.tensor:
    """Turn each pair (a, b), given the pairs (c0, c1) at ``cos`` and (s0, s1) at ``sin``.

    full:     a * c0 - b * s0,          b * c1 + a * s1
    strided:  a * c0 - b * s1,          b * c0 + a * s1
    complex:  fma(a, c0, -(b * c1)),    fma(a, c1, b * c0)
    """
    a, b = pairs(tile)
    c0, c1 = pairs(load(cos, inside))
    if TURN == "complex":
        real, imaginary = tl.fma(a, c0, b * c1 * -1.0), tl.fma(a, c1, b * c0)
    else:
        s0, s1 = pairs(load(sin, inside))
        if TURN == "strided":
            s0, c1 = s1, c0
        real = times(a, c0, GUARD) - times(b, s0, GUARD)
        imaginary = times(b, c1, GUARD) + times(a, s1, GUARD)
    return tl.reshape(tl.join(real, imaginary), tile.shape)


@triton.jit
def scaled(
    tile: tl.tensor, rstd: tl.tensor, weights: tl.tensor,
    DTYPE: tl.constexpr, NORM: tl.constexpr, GUARD: tl.constexpr,
) -> tl.tensor:
    """NORM says which of these it is:

    fused:  r((x * rstd) * weight)
    cast:   r(r(x * rstd) * weight)
    offset: r((x * rstd) * (1 + weight))
    """
    if NORM == "cast":
        tile = rounded(tile * rstd, DTYPE, GUARD) * weights
    else:
        tile = (rstd * tile) * (1.0 + weights if NORM == "offset" else weights)
    return rounded(tile, DTYPE, GUARD)


@entry_point
def norm_and_turn(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    rstds: tl.tensor, eps: tl.float32, factor: tl.float32, record: tl.int32,
    total: tl.int32, rows: tl.int32, heads: tl.int32,
    out_batch: tl.int32, out_row: tl.int32, out_head: tl.int32,
    x_batch: tl.int32, x_row: tl.int32, x_head: tl.int32,
    cos_batch: tl.int32, cos_row: tl.int32, cos_head: tl.int32,
    sin_batch: tl.int32, sin_row: tl.int32, sin_head: tl.int32, weight_row: tl.int32,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, NORM: tl.constexpr, TURN: tl.constexpr,
    SUM: tl.constexpr,
    THREADS: tl.constexpr, ACROSS: tl.constexpr, PAIRED: tl.constexpr, FOURS: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """r(rotated(y)), or y with no TURN, where y is scaled(x), or x with no NORM.

    SUM says what rstd is. With ``record`` it is written to ``rstds``, for the gate.

    given:           read from ``rstds``
    mean:            rsqrt(as_mean(x) * factor + eps)
    fma or rounded:  rsqrt(as_fused_norm(x) / WIDTH + eps), with squares added that way
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    line = lines(total, BLOCK)
    batch, row, head = places(line, rows, heads)
    at = tl.arange(0, PADDED)[None, :]
    inside = at < WIDTH

    x = seek(x, x_batch, x_row, (batch, row, head * x_head), VECTOR)
    tile = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if NORM != "none":
        # The stride is zero, but a literal zero is folded away together with the alignment.
        weights = load(seek(weight, 0, weight_row, (batch, row, 0), VECTOR) + at, inside)
        if SUM == "given":
            rstd = tl.load(rstds + line)[:, None]
        elif SUM == "mean":
            squares = as_mean(tile, (x,), WIDTH, GUARD, THREADS, ACROSS, PAIRED, FOURS)
            rstd = rsqrt(times(squares, factor, GUARD) + eps)
        elif WIDTH == PADDED:
            rstd = rsqrt(times(as_fused_norm(tile, ACROSS, SUM == "fma"), 1.0 / WIDTH, GUARD) + eps)
        else:
            rstd = rsqrt(tl.div_rn(as_fused_norm(tile, ACROSS, SUM == "fma"), WIDTH * 1.0) + eps)
        tile = scaled(tile, rstd, weights, DTYPE, NORM, GUARD)
    if TURN != "none":
        cos = seek(cos, cos_batch, cos_row, (batch, row, head * cos_head), VECTOR)
        sin = seek(sin, sin_batch, sin_row, (batch, row, head * sin_head), VECTOR)
        tile = rounded(rotated(tile, cos + at, sin + at, inside, TURN, GUARD), DTYPE, GUARD)
    out = seek(out, out_batch, out_row, (batch, row, head * out_head), VECTOR)
    tl.store(out + at, tile, inside)
    if SUM != "given":  # noqa: SIM102 (the outer test is made at compile time)
        if record != 0:
            tl.store(rstds + line[:, None], rstd)
# fmt: on


def tile_for(width: int, tuning: Tuning, *, is_mean: bool) -> tuple[int, int, int]:
    """A program's padded width, its rows and its warps."""
    if width > WIDEST_ROW:
        raise Unsupported(f"width {width} is above {WIDEST_ROW}")
    padded, elements = max(4, triton.next_power_of_2(width)), 8 * tuning.block * tuning.depth
    block = 1 if is_mean and width > NARROW.value else max(1, elements // padded)
    return padded, block, tuning.warps * max(1, padded // elements)


def _planner(
    tuning: Tuning, norm: str, turn: str, *, is_mean: bool = False
) -> Callable[[Call], Launch]:
    """Plan calls whose inputs are x, a weight if there is a norm, and the tables that turn has."""

    def plan(call: Call) -> Launch:
        x, weight, cos, sin = _operands(call.inputs, norm, turn)
        rows = as_rows(call.out, (x, cos, sin, weight), depth=3)
        padded, block, warps = tile_for(rows.width, tuning, is_mean=is_mean)
        return Launch(
            norm_and_turn,
            programs=-(-rows.count // block),
            numbers=as_int32(rows.count, *rows.outer[1:], *rows.strides[:-3], 0),
            constants={
                **{"WIDTH": rows.width, "PADDED": padded, "NORM": norm, "TURN": turn},
                **{"SUM": "given", **dict.fromkeys(_TREE, 0)},
                **{**tuning.constants(rows.vector), "BLOCK": block},
            },
            options=tuning.options(warps),
        )

    return plan


def _as_real(turns: Operand) -> Operand:
    if isinstance(turns, torch.Tensor):
        return torch.view_as_real(turns)
    if turns.strides[-1:] != (1,):
        raise Unsupported(NOT_DENSE)
    strides = (*(2 * stride for stride in turns.strides[:-1]), 1)
    return View((*turns.shape[:-1], 2 * turns.shape[-1]), strides, torch.float32, turns.alignment)


def _operands(given: tuple[Operand, ...], norm: str, turn: str) -> tuple[Operand, ...]:
    """x, weight, cos and sin. Where the op has none, x stands in and is not read."""
    x, weight = given[0], given[0 if norm == "none" else 1]
    if turn == "none":
        return x, weight, x, x
    if turn == "complex":
        return x, weight, _as_real(given[-1]), x
    return x, weight, given[-2], given[-1]


def one_pass(op: str, tuning: Tuning, norm: str, turn: str, order: NormOrder | MeanOrder) -> Kernel:
    """Mirror eager's fused RMSNorm, or one that is spelled out with ``mean``."""
    plan_launch = _planner(tuning, norm, turn, is_mean=isinstance(order, MeanOrder))

    def plan(call: Call) -> Launch:
        x, weight = call.inputs[:2]
        if norm == "fused":
            check_groups_of_four(x.shape[-1], WIDEST_ROW, x=x, weight=weight)
            if len(x.shape) > 3 and x.strides[1] == 1:
                raise Unsupported("eager takes x for channels-last, and sums it in another order")
        summing, facts = (
            summed_as_mean(order, x) if isinstance(order, MeanOrder) else _as_norm(order, x)
        )
        launch = plan_launch(call)
        factor = factor_of_mean(math.prod(x.shape[:-1]), x.shape[-1])

        def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
            return (*_operands(tensors, norm, turn), NO_STATISTICS), (*scalars, factor, 0)

        constants = {**launch.constants, **summing}
        return dataclasses.replace(launch, constants=constants, prepare=prepare, facts=facts)

    return Kernel(f"{op}.one_pass:{order.name}".rstrip(":"), plan, recording)


def recording(launch: Launch, statistics: torch.Tensor) -> Launch:
    """For a kernel whose last tensor is ``rstds``, and whose last scalar is ``record``."""

    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        assert launch.prepare is not None
        tensors, scalars = launch.prepare(tensors, scalars)
        return (*tensors[:-1], statistics), (*scalars[:-1], 1)

    return dataclasses.replace(launch, prepare=prepare)


def _as_norm(order: NormOrder, x: View) -> Summing:
    """For rows that eager's threads read at once."""
    *outer, width = x.shape
    threads, facts = order.threads_for(math.prod(outer), width)
    check_groups_of_four(width, 4 * threads)
    return {"SUM": "rounded" if order.rounds_squares else "fma", "ACROSS": order.lanes}, facts


def summed_as_mean(order: MeanOrder, x: View) -> Summing:
    *outer, width = x.shape
    check_groups_of_four(width, WIDEST_ROW)
    if any(n > 1 and step == 1 for n, step in zip(outer, x.strides, strict=False)):
        raise Unsupported("the rows of x overlap, so eager may square it into another layout")
    tree, alike = order.tree(math.prod(outer), width)
    return {"SUM": "mean", **dict(zip(_TREE, tree, strict=True))}, (alike,)


def rotation(op: str, tuning: Tuning, turn: str) -> Kernel:
    plan_launch = _planner(tuning, "none", turn)

    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        return (*_operands(tensors, "none", turn), NO_STATISTICS), _NO_NORM

    def plan(call: Call) -> Launch:
        x = call.inputs[0]
        has_whole_pairs = x.alignment >= 8 and not any(step % 2 for step in x.strides[:-1])
        if turn == "complex" and x.dtype == torch.float32 and not has_whole_pairs:
            raise Unsupported("x has an odd offset or stride, so eager cannot view it as complex")
        return dataclasses.replace(plan_launch(call), prepare=prepare)

    return Kernel(op, plan)


def two_pass(op: str, tuning: Tuning) -> Kernel:
    """Eager's own RMSNorm, whatever its order, and then one kernel for the rotation."""
    plan_rotation = _planner(tuning, "none", "full")

    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        x, weight, cos, sin = tensors
        normed = F.rms_norm(x, x.shape[-1:], weight, scalars[0]).contiguous()
        return (normed, normed, cos, sin, NO_STATISTICS), _NO_NORM

    def plan(call: Call) -> Launch:
        x, _, cos, sin = call.inputs
        launch = plan_rotation(Call(call.out, (dense(x.shape, x.dtype), cos, sin)))
        return dataclasses.replace(launch, prepare=prepare)

    return Kernel(f"{op}.two_pass", plan)


def mean_two_pass(op: str, tuning: Tuning, norm: str, turn: str) -> Kernel:
    """Eager's own mean of squares, and then one kernel for all that follows it."""
    plan = _planner(tuning, norm, turn, is_mean=True)

    def prepare(tensors: Tensors, scalars: Scalars) -> Arguments:
        mean = tensors[0].float().pow(2).mean(-1, keepdim=True)
        rstds = torch.rsqrt(mean + scalars[0]).contiguous()
        return (*_operands(tensors, norm, turn), rstds), _NO_NORM

    return Kernel(f"{op}.two_pass", lambda call: dataclasses.replace(plan(call), prepare=prepare))
