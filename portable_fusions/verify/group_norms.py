"""Holds GroupNorm's kernels to eager: their arithmetic on probes, and their order at each size."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch

from portable_fusions import backends, layout
from portable_fusions.compiler import group_norms
from portable_fusions.compiler.group_norms import GroupNorm
from portable_fusions.device import Device
from portable_fusions.verify import gate
from portable_fusions.verify.samples import Samples

GROUPS = 8  # of each kind of data


def admit(where: Device, norm: GroupNorm) -> int:
    """The number of values compared. Raises as ``gate.admit`` does."""
    kind = norm.order, norm.dtype, norm.block
    is_dense = layout.is_row_major(norm.shape, norm.strides)
    questions: dict[Hashable, Any] = {
        (kind, norm.has_weight, norm.has_bias, norm.positions > 1): _check_arithmetic,
        (kind, norm.length.bit_length(), norm.groups.bit_length(), is_dense): _check_order,
    }
    name, has_rival = "group_norm", norm.order is not backends.for_device(where).group_norms[-1]
    return sum(
        gate.admit(where, key, name, functools.partial(check, where, norm), has_rival=has_rival)
        for key, check in questions.items()
    )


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


def _cancelling(rows: torch.Tensor) -> torch.Tensor:
    """Each row's mean is then only what was rounded on the way, and shows in any dtype."""
    half = rows.shape[1] // 2
    rows[:, half : rows.shape[1] - half] = 0
    rows[:, rows.shape[1] - half :].copy_(rows[:, :half].flip(1)).neg_()
    return rows


def _check_order(where: Device, norm: GroupNorm) -> int:
    """At the call's own size, for which eager may have another kernel."""
    x = torch.empty(norm.shape, dtype=norm.dtype, device=where.handle)
    x.normal_(8192, 4096, generator=torch.Generator(where.handle).manual_seed(0))
    _cancelling(x.view(norm.groups, -1))
    weights = [x.new_ones(norm.shape[1]) if has else None for has in norm[-2:]]
    _, ours = _run(where, norm, x, *weights)
    if not layout.is_row_major(norm.shape, norm.strides):
        x = x.new_empty_strided(norm.shape, layout.packed(norm.shape, norm.strides)).copy_(x)
    _, expected = _eager(norm, x, *weights)
    return gate.compare([(ours.to(expected.dtype), expected)], "probe statistics")


def _check_arithmetic(where: Device, live: GroupNorm) -> int:
    (threads, vector), ahead = live.block, backends.for_device(where).tuning.ahead
    channels, positions = live.channels, live.positions
    if threads == live.order.blocks[-1][1]:  # two rounds, a sixth step that can tie, an odd end
        positions = (2 * max(ahead, 3) + 1) * threads // 6 * 2 + 8 + vector
        channels, positions = (3, positions) if live.positions > 1 else (3 * positions, 1)
    make, length = Samples(live.dtype, 0, where.handle), channels * positions
    # Subnormal quotients can tie. All threads get the same, or merging would hide that.
    faint = make.normal(20, length // threads + 1, std=torch.finfo(live.dtype).tiny / 4)
    x = torch.cat(
        [
            make.normal(GROUPS // 2, length),
            make.normal(GROUPS // 2, length, std=0.003),  # which shows how eps is rounded
            make.normal(GROUPS, length, mean=40.0),
            make.heavy_tailed(GROUPS, length),
            _cancelling(make.normal(GROUPS, length, mean=8192, std=4096)),
            make.swamped_rows(GROUPS, length),
            make.among([0.0, -0.0], GROUPS // 2, length),
            faint.repeat_interleave(threads, 1)[:, :length],
            make.edge_rows(48, length),
        ]
    )
    if live.order.block_for(len(x), length) != live.block:  # an odd number of groups
        x = x[1:].clone()
    samples, compared = 2 - len(x) % 2, 0
    x = x.view(samples, -1, positions)
    for eps, values in (1e-5, make.normal), (0.0, functools.partial(make.drawn, make.specials())):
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
