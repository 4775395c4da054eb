"""The rotary embedding of language models: split halves, for queries and keys together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from portable_fusions.ops.probes import Probes
from portable_fusions.ops.rope import head_width
from portable_fusions.spec import Arguments, Op, Shape, Tensors, Unsupported


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def _whole(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


def _partial(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Tensors:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    turned = cos.shape[-1]
    parts = [[_rotated(x[..., :turned], cos, sin), x[..., turned:]] for x in (q, k)]
    return torch.cat(parts[0], dim=-1), torch.cat(parts[1], dim=-1)


def _shape(partial: bool, q: Shape, k: Shape, cos: Shape, sin: Shape) -> Shape:
    if (len(q), len(k), len(cos)) != (4, 4, 3) or (q[0], *q[2:]) != (k[0], *k[2:]) or 0 in k:
        raise Unsupported("q and k are not both [batch, heads, tokens, width], or one is empty")
    widths = range(2, q[-1] + 1) if partial else q[-1:]
    if cos != sin or cos[:2] not in ((1, q[2]), (q[0], q[2])) or cos[2] % 2 or cos[2] not in widths:
        raise Unsupported("the tables are not [batch, tokens, width] with an even width that fits")
    return q


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype)
    width = width or 128
    q, k = (make.normal(2, 7, heads, width).transpose(1, 2) for heads in (5, 3))
    yield (q, k, make.normal(2, 7, width), make.normal(2, 7, width)), ()
    yield (k, q, make.normal(1, 7, width), make.normal(1, 7, width)), ()

    x, cos, sin = (make.refolded(values, width)[None] for values in make.special_combinations(3))
    yield (x[None], sin[None], cos, sin), ()
    yield (cos[None], x.flip(-1)[None], x, sin), ()
    values = make.refolded(make.every_value(), width)[None]
    tables = make.normal(*values.shape), make.normal(*values.shape)
    yield (values[None], make.normal(1, *values.shape), *tables), ()


def _refit(probe: Tensors, live: Tensors, half: int) -> Iterator[Tensors]:
    q, k, *tables = probe
    yield q, k, *(table[..., : 2 * half] for table in tables)


def _example(
    partial: bool, make: Callable[..., torch.Tensor], tokens: int, width: int
) -> Arguments:
    """Four queries to a key. A partial rotation turns three quarters of a head."""
    head = head_width(width)
    q, k = (
        make(1, tokens, n, head).transpose(1, 2) for n in (width // head, -(-width // 4 // head))
    )
    angles = make(1, tokens, max(1, 3 * head // 8) if partial else head // 2).repeat(1, 1, 2)
    return (q, k, angles.cos(), angles.sin()), ()


def _rotation(name: str, *, partial: bool) -> Op:
    return Op(
        name,
        eager=_partial if partial else _whole,
        shape=functools.partial(_shape, partial),
        probes=_probes,
        example=functools.partial(_example, partial),
        results=2,
        own_shapes=lambda q, k, *tables: (q, k),
        refit=_refit,
    )


HALF_ROPE = _rotation("half_rope", partial=False)
PARTIAL_HALF_ROPE = _rotation("partial_half_rope", partial=True)
