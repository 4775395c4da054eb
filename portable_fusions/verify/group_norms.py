"""Holds GroupNorm's kernels to eager: their arithmetic on probes, and their order at each size."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from portable_fusions import backends, layout
from portable_fusions.compiler import group_norms
from portable_fusions.compiler.group_norms import GroupNorm
from portable_fusions.device import Device
from portable_fusions.kernels.orders import GroupOrder
from portable_fusions.spec import Unsupported
from portable_fusions.verify import gate, search
from portable_fusions.verify.samples import Samples, cancelling

GROUPS = 8  # of each kind of data


def admitted(where: Device, call: GroupNorm) -> tuple[GroupNorm, int]:
    """In the first order that has eager's bits, and the number of values compared.

    Raises as ``gate.admit`` does.
    """
    known = backends.for_device(where).group_norms
    families = itertools.groupby(known, lambda each: (each.blocks, each.lanes, each.pairs))
    for family in (*search.seen_of_groups(where, call), *((*each,) for _, each in families)):
        with _unless_rejected():
            return _of_family(where, call, family, has_rival=True)
    found = search.orders_of_groups(where, call, is_known=bool(known))
    return _of_family(where, call, found, has_rival=False)


def _of_family(
    where: Device, call: GroupNorm, orders: tuple[GroupOrder, ...], *, has_rival: bool
) -> tuple[GroupNorm, int]:
    """These orders share their statistics, so all are out if the first has the wrong ones.

    One that was quietly rejected as a guess is asked anew once it has no rival.
    """
    *others, last = norms = [call._replace(order=each) for each in orders]
    _admit_order(where, norms[0], has_rival=has_rival)
    for norm in others:
        with _unless_rejected():
            return _admitted(where, norm, has_rival=True)
    return _admitted(where, last, has_rival=has_rival)


@contextlib.contextmanager
def _unless_rejected() -> Iterator[None]:
    try:
        yield
    except gate.Deferred:
        raise
    except Unsupported:
        return


def _admitted(where: Device, norm: GroupNorm, *, has_rival: bool) -> tuple[GroupNorm, int]:
    question = norm.order, norm.dtype, norm.block, *norm[-2:], norm.positions > 1, has_rival
    check = functools.partial(_check_arithmetic, where, norm)
    compared = gate.admit(where, question, "group_norm", check, has_rival=has_rival)
    return norm, compared + _admit_order(where, norm, has_rival=has_rival)


def _admit_order(where: Device, norm: GroupNorm, *, has_rival: bool) -> int:
    group_norms.launches(norm, backends.for_device(where).tuning, [(None, 0)] * 6)  # if it fits
    sizes = norm.length.bit_length(), norm.groups.bit_length()
    is_dense = layout.is_row_major(norm.shape, norm.strides)
    question = norm.order, norm.dtype, norm.block, sizes, is_dense, has_rival
    check = functools.partial(_check_order, where, norm)
    return gate.admit(where, question, "group_norm", check, has_rival=has_rival)


def _run(where: Device, norm: GroupNorm, *given: Any) -> list[torch.Tensor]:
    """Each channel's factors, and each group's statistics."""
    scratch = [given[0].new_full(shape, 91, dtype=torch.float32) for shape in norm.scratch]
    memory: dict[Hashable, Any] = {i: x for i, x in enumerate((*given, *scratch)) if x is not None}
    places = [(i if i in memory else None, 0) for i in range(6)]
    launches = group_norms.launches(norm, backends.for_device(where).tuning, places)
    for launch in launches:
        gate.binary(where, launch).compile_ahead()
    for launch in launches:
        gate.require_launchable(where, launch)
        gate.run(where, launch, memory)
    return scratch[1:]


def _eager(
    norm: GroupNorm, x: torch.Tensor, weight: Any, bias: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Its result, and its statistics."""
    sizes = norm.shape[0], norm.shape[1], norm.positions, norm.per_sample
    with torch.autocast(x.device.type, enabled=False):
        result, *statistics = torch.native_group_norm(x, weight, bias, *sizes, norm.eps)
    return result, torch.stack(statistics).flatten(1)


def _check_order(where: Device, norm: GroupNorm) -> int:
    """At the call's own size, for which eager may have another kernel."""
    x = torch.empty(norm.shape, dtype=norm.dtype, device=where.handle)
    x.normal_(8192, 4096, generator=torch.Generator(where.handle).manual_seed(0))
    cancelling(x.view(norm.groups, -1))
    weights = [x.new_ones(norm.shape[1]) if has else None for has in norm[-2:]]
    _, ours = _run(where, norm, x, *weights)
    if not layout.is_row_major(norm.shape, norm.strides):
        x = x.new_empty_strided(norm.shape, layout.packed(norm.shape, norm.strides)).copy_(x)
    _, expected = _eager(norm, x, *weights)
    return gate.compare([(ours.to(expected.dtype), expected)], "probe statistics")


def _in_two_camps(make: Samples, length: int, threads: int, vector: int) -> torch.Tensor:
    """Groups in which one bit of a thread's number picks one of two sequences.

    One level of merges then makes much of the variance, and all its merges round alike.
    """
    rows, steps = 11 * GROUPS, -(-length // (threads * vector))
    ours, theirs = (make.normal(rows, steps, 1, vector, mean=mean) for mean in (0.0, 4.0))
    numbers = torch.arange(max(rows, threads), device=ours.device)
    camps = numbers[:threads] >> numbers[:rows, None] % max(1, threads.bit_length() - 1) & 1
    return torch.where(camps[:, None, :, None] == 0, ours, theirs).flatten(1)[:, :length]


def _check_arithmetic(where: Device, live: GroupNorm) -> int:
    (threads, vector), ahead = live.block, backends.for_device(where).tuning.ahead
    channels, positions = live.channels, live.positions
    if (math.inf, threads) in live.order.blocks:  # two rounds, a sixth step that ties, an odd end
        positions = (2 * max(ahead, 3) + 1) * threads // 6 * 2 + 8 + vector
        channels, positions = (3, positions) if live.positions > 1 else (3 * positions, 1)
    else:  # the verdict serves each length that gets these threads, so as many steps as any takes
        spare = max(
            0, next(most for most, its in live.order.blocks if its == threads) - live.length
        )
        if positions > 1:
            positions += int(spare) // (2 * channels) * 2
        else:
            channels += int(spare) // 2 * 2
    make, length = Samples(live.dtype, 0, where.handle), channels * positions
    # Subnormal quotients can tie. All threads get the same, or merging would hide that.
    faint = make.normal(20, length // threads + 1, std=torch.finfo(live.dtype).tiny / 4)
    mixed = torch.cat(
        [
            make.normal(GROUPS // 2, length),
            make.normal(GROUPS // 2, length, std=0.003),  # which shows how eps is rounded
            make.normal(GROUPS, length, mean=40.0),
            make.heavy_tailed(GROUPS, length),
            cancelling(make.normal(GROUPS, length, mean=8192, std=4096)),
            make.swamped_rows(GROUPS, length),
            make.among([0.0, -0.0], GROUPS // 2, length),
            faint.repeat_interleave(threads, 1)[:, :length],
            make.edge_rows(48, length),
        ]
    )
    # The shift of a constant group swamps the bias, so that its rounding is all that is left.
    level = make.normal(3 * GROUPS, 1, std=3000.0).expand(-1, length)
    stark = torch.cat([_in_two_camps(make, length, threads, vector), level])
    specials, compared = functools.partial(make.drawn, make.specials()), 0
    for x, eps, values in (
        (mixed, 1e-5, make.normal),
        (mixed, 0.0, specials),
        (stark, 1e-5, make.normal),
    ):
        if live.order.block_for(len(x), length) != live.block:  # an odd number of groups
            x = x[1:].clone()
        x = x.view(2 - len(x) % 2, -1, positions)
        norm = live._replace(
            shape=(*x.shape,), strides=x.stride(), per_sample=x.shape[1] // channels, eps=eps
        )
        weights = [values(x.shape[1], 1) if has else None for has in norm[-2:]]
        factors, statistics = _run(where, norm, x, *weights)
        compared += gate.compare(
            [(statistics, _eager(norm._replace(eps=norm.rounded_eps), x.float(), None, None)[1])],
            "probe statistics",
        )
        with torch.autocast(where.handle.type, enabled=False):
            ours = group_norms.normalized(
                norm, lambda op, *given: op(*given), x, *factors, *weights
            )
        expected, _ = _eager(norm, x, *(w if w is None else w.flatten() for w in weights))
        compared += gate.compare([(ours.to(x.dtype), expected)], "probe outputs")
    return compared
