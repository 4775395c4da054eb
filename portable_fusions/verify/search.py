"""Finds eager's order of summation on the device, where the registry's first guess misses it.

Eager is a black box here. Its fp32 statistics of a few rows are held to those of each order in
``spaces``, which needs no compile. What is found is only one more candidate for the gate.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from portable_fusions import backends
from portable_fusions.compiler import kernel
from portable_fusions.compiler.group_norms import GroupNorm
from portable_fusions.compiler.reductions import Order, Sought, as_seen
from portable_fusions.device import Device
from portable_fusions.kernels.orders import (
    ANY_ROWS,
    GroupOrder,
    Seen,
    factor_of_mean,
    group_orders,
)
from portable_fusions.spec import Launch, Pointer, dtype_name
from portable_fusions.verify import gate, spaces
from portable_fusions.verify.samples import Samples, cancelling

Result = TypeVar("Result")
Model = Callable[[Tensor], Callable[[Any], Tensor]]
Root = Callable[[Tensor], Tensor] | None  # from the CPU to the CPU

_FEW, _MANY = 10, 256  # rows: to sift the orders, and to tell apart those that seldom differ
_SETTLED = 8192  # rows, or a group's elements, from which their number is taken to change no order
_RSQRT, _RECIPROCAL = "rsqrt(x)", "hardware_reciprocal(x, zero)"
_NO_ORDER = "follows no order that a kernel can"

_found: dict[Device, list[Seen]] = {}


def found(where: Device) -> list[Seen]:
    """The orders that the device's registry lacks."""
    return list(_found.get(where, ()))


def order(where: Device, sought: Sought, rows: int, known: Sequence[Order]) -> Order:
    """The ``known`` orders go first. With none known, it is no fault to find none.

    Eager's order may change with the number of rows. It is taken to hold between two counts that
    share it and a power of two. Raises as ``gate.admit`` does.
    """
    name = f"{sought.reduction.name} in {dtype_name(sought.dtype)}"
    fewest = min(1 << rows.bit_length() - 1, _SETTLED)
    octave = range(fewest, 2 * fewest if fewest < _SETTLED else ANY_ROWS.stop)
    guesses = {_plain(each): each for each in reversed(known)}
    for counts in octave, range(rows, rows + 1):
        case = sought, counts, (*reversed(guesses),)
        find = functools.partial(_of_rows, where, *case)
        if fitting := _searched(where, case, name, find, is_known=bool(known)):
            break
    [seen] = fitting
    return guesses.get(seen.order) or as_seen(seen)


def _plain(order: Order) -> Any:
    return dataclasses.replace(order.norm, threads=order.threads) if order.norm else order.tree


def seen_of_groups(where: Device, norm: GroupNorm) -> list[tuple[GroupOrder, ...]]:
    """Those in the registry's ``seen``, each with every way to go on from its statistics."""
    (groups, length), seen = _stand_in(norm), backends.for_device(where).seen
    return [
        _family(x) for x in seen if (x.op, x.width) == ("group_norm", length) and groups in x.rows
    ]


def orders_of_groups(where: Device, norm: GroupNorm, *, is_known: bool) -> tuple[GroupOrder, ...]:
    """The same for the one that a search finds. Raises as ``gate.admit`` does."""
    find = functools.partial(_of_groups, where, *_stand_in(norm))
    return _family(_searched(where, _stand_in(norm), "group_norm", find, is_known=is_known))


def _stand_in(norm: GroupNorm) -> tuple[int, int]:
    """So many groups of such a length are taken to have the same order."""
    return _MANY + norm.groups % 2, min(norm.length, _SETTLED + norm.length % 2)


def _family(seen: Seen) -> tuple[GroupOrder, ...]:
    assert isinstance(seen.order, GroupOrder)
    [(longest, threads)] = seen.order.blocks
    blocks = ((longest if longest < _SETTLED else math.inf, threads),)
    return group_orders(blocks, seen.order.lanes, (False, True), pairs=seen.order.pairs)


def _searched(
    where: Device, question: Hashable, name: str, find: Callable[[], Result], *, is_known: bool
) -> Result:
    def examine() -> Result:
        with torch.autocast(where.handle.type, enabled=False):
            return find()

    return gate.admit(where, ("search", question), name, examine, has_rival=not is_known)


def _of_rows(where: Device, sought: Sought, counts: range, guesses: tuple[Any, ...]) -> list[Seen]:
    """One order, or none if the first and the last count have different ones."""
    x, root = _probe(where, sought.dtype, _MANY, sought.width), _root(where, sought)
    ends = sorted({counts[0], counts[-1]}) if counts[0] < _SETTLED else [counts[0]]
    seen = {count: _statistics(sought, x, count) for count in ends}

    def fits(count: int, made: Tensor) -> bool:
        factor = factor_of_mean(count, sought.width) if sought.name == "mean" else 1
        return _is_eagers(seen[count], root, made * factor)

    space, model = _space(where, sought)
    each, made = _first(itertools.chain(guesses, space), model, x, functools.partial(fits, ends[0]))
    if not fits(ends[-1], made):
        return []
    its = Seen(sought.reduction.name, dtype_name(sought.dtype), sought.width, counts, each)
    if each not in guesses:
        _found.setdefault(where, []).append(its)
    return [its]


def _of_groups(where: Device, groups: int, length: int) -> Seen:
    x = _probe(where, torch.float32, groups, length)
    _, *statistics = torch.native_group_norm(x[None], None, None, 1, groups, length, groups, 0.0)
    root = functools.partial(_on_device, where, _RSQRT)
    fits = functools.partial(_is_eagers, torch.cat(statistics).cpu(), root)
    each, _ = _first(spaces.group_norms(length), spaces.group_moments, x, fits)
    alike = range(2 - groups % 2, ANY_ROWS.stop, 2)
    seen = Seen("group_norm", dtype_name(x.dtype), length, alike, each)
    _found.setdefault(where, []).append(seen)
    return seen


def _space(where: Device, sought: Sought) -> tuple[Iterator[Any], Model]:
    method = sought.reduction.method
    if method == "moments":
        every = torch.arange(sought.width + 1, dtype=torch.float32, device="cpu")
        table = functools.cache(functools.partial(_on_device, where, _RECIPROCAL, every))
        model = functools.partial(spaces.moments, hardware=lambda counts: table()[counts.long()])
        return spaces.layer_norms(), model
    if method == "fused squares":
        return spaces.rms_norms(), spaces.mean_squares
    of_squares = method == "squares"
    return spaces.trees(sought.width), functools.partial(spaces.sums, of_squares=of_squares)


def _root(where: Device, sought: Sought) -> Root:
    """A norm's is the kernels' own. On ROCm, ``torch.rsqrt`` need not have its bits."""
    if sought.reduction.is_norm:
        return functools.partial(_on_device, where, _RSQRT)
    is_of_squares = sought.reduction.method == "squares"
    return (lambda x: x.to(where.handle).sqrt().cpu()) if is_of_squares else None


def _first(
    orders: Iterator[Any], model: Model, x: Tensor, fits: Callable[[Tensor], bool]
) -> tuple[Any, Tensor]:
    """The first order that gives eager's statistics, and those."""
    rows = x.float().cpu()
    of_few, of_all = model(rows[: _FEW + len(rows) % 2]), model(rows)
    for each in orders:
        if fits(of_few(each)) and fits(made := of_all(each)):
            return each, made
    raise gate.Mismatch(_NO_ORDER)


def _probe(where: Device, dtype: torch.dtype, rows: int, width: int) -> Tensor:
    """Several kinds of row in turn. 16-bit values must be scattered, or they add up exactly."""
    make, shape = Samples(dtype, 0, where.handle), (rows // 5 + 1, width)
    scattered = make.normal(*shape) * make.normal(*shape, std=4.0).clamp(max=8).exp()
    lone = make.normal(*shape)
    lone[:, :4] *= 256  # one thread's roundings then outweigh the others'
    kinds = cancelling(scattered), make.normal(*shape), lone, make.heavy_tailed(*shape)
    edges = make.edge_rows(*shape)[: shape[0]]  # an infinity shows even a fold with idle threads
    return torch.stack([*kinds, edges], 1).flatten(0, 1)[:rows]


def _statistics(sought: Sought, x: Tensor, count: int) -> Tensor:
    """Eager's of each row of ``x``, from calls on so many rows."""
    eager, width = getattr(torch.ops.aten, sought.name), [sought.width]

    def of(rows: Tensor) -> Any:
        if sought.reduction.method == "moments":
            return torch.stack(eager(rows, width, None, None, 0.0)[1:]).flatten(1).float()
        if sought.reduction.is_norm:
            return eager(rows, width, None, 0.0)[1].flatten().float()
        return eager(rows, dim=[-1], dtype=torch.float32)

    starts = range(0, len(x), count)
    calls = (x[torch.arange(at, at + count, device=x.device) % len(x)] for at in starts)
    return torch.cat([*map(of, calls)], -1)[..., : len(x)].cpu()


def _is_eagers(seen: Tensor, root: Root, made: Tensor) -> bool:
    """Whether it begins as what was seen, once the device has taken the root of its last part."""
    seen = seen[..., : made.shape[-1]]
    if root is None:
        return _are_equal(made, seen)
    made, seen = torch.atleast_2d(made, seen)  # type: ignore[no-untyped-call]
    if not _are_equal(made[:-1], seen[:-1]):
        return False
    return _are_equal(root(made[-1]), seen[-1])


_are_equal = functools.partial(torch.allclose, rtol=0, atol=0, equal_nan=True)


def _on_device(where: Device, formula: str, x: Tensor) -> Tensor:
    """What a kernel makes of each value of ``x``, which is a row of fp32 on the CPU."""
    tuning = backends.for_device(where).tuning
    lines = (
        f"at = values + vectors({tuning.block}, program)",
        "x = tl.load(at)",
        f"tl.store(at, {formula})",
    )
    source = kernel.source("of_each", (("values", "tensor"), ("zero", "float32")), lines)
    programs = len(x) // tuning.block + 1
    values = torch.cat([x, x.new_ones(programs * tuning.block - len(x))]).to(where.handle)
    launch = Launch(source, programs, (Pointer(0, 0, x.dtype),), (0.0,), tuning.options())
    gate.run(where, launch, {0: values})
    return values[: len(x)].cpu()
