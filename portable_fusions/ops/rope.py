"""Rotary embeddings over adjacent pairs, in the three ways that models spell them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from portable_fusions import layout
from portable_fusions.ops.probes import Probes
from portable_fusions.spec import DTYPES, Arguments, Op, Shape, Tensors, Unsupported


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-imaginary, real], dim=-1).flatten(-2)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def interleaved(like: torch.Tensor, even: torch.Tensor, odd: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(like)
    result[..., 0::2] = even
    result[..., 1::2] = odd
    return result


def _rotated_strided(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., 0::2], sin[..., 1::2]
    return interleaved(x, a * cos - b * sin, a * sin + b * cos)


def rotated_complex(x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    product = torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns
    return torch.view_as_real(product).flatten(-2).to(x.dtype)


def rotation_shape(x: Shape, *tables: Shape) -> Shape:
    if not x or x[-1] % 2 or layout.broadcast(x, *tables) != x:
        raise Unsupported("x has no last axis of even width, or the tables do not fit it")
    return x


def complex_shape(x: Shape, turns: Shape) -> Shape:
    return rotation_shape(x, (*turns[:-1], 2 * math.prod(turns[-1:])))


def rotation_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make, wide = Probes(dtype), Probes(torch.float32)
    width = width or 128
    yield (make.hard_rows(width).view(4, 8, 2, width), *wide.normal(2, 8, 1, width)), ()

    # Products that almost cancel leave only their roundings, which show where an FMA stands.
    x = make.normal(2, 8, 3, width // 2).repeat_interleave(2, dim=-1)
    cos = wide.normal(2, 8, 1, width // 2, std=1024.0).repeat_interleave(2, dim=-1)
    sin = cos * wide.normal(*cos.shape, mean=1.0, std=2**-21)
    sin[1] *= -1
    yield (x, cos, sin), ()

    x, cos, sin = (make.refolded(values, width) for values in make.special_combinations(3))
    yield (x, cos, sin), ()
    yield (cos, x, sin), ()
    values = make.refolded(make.every_value(), width)
    yield (values, *wide.normal(2, *values.shape)), ()


def as_complex(cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return torch.complex(cos[..., 0::2].float(), sin[..., 1::2].float())


def _complex_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    for (x, cos, sin), _ in rotation_probes(dtype, width):
        yield (x, as_complex(cos, sin)), ()


def head_width(width: int) -> int:
    return max(size for size in range(2, 129, 2) if width % size == 0)


def heads_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Tensors:
    """The queries inside a packed projection, a weight, and tables that all heads share."""
    head = head_width(width)
    x = make(1, tokens, 3 * width)[..., :width].unflatten(-1, (-1, head))
    angles = make(1, tokens, 1, head // 2).float().repeat_interleave(2, dim=-1)
    return x, make(head), angles.cos(), angles.sin()


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    x, _, cos, sin = heads_example(make, tokens, width)
    return (x, cos, sin), ()


def _complex_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    x, _, cos, sin = heads_example(make, tokens, width)
    return (x, as_complex(cos, sin)), ()


ROPE = Op(
    "rope",
    eager=rotated,
    shape=rotation_shape,
    probes=rotation_probes,
    example=_example,
    own_dtypes={1: DTYPES, 2: DTYPES},
)
STRIDED_ROPE = Op(
    "strided_rope",
    eager=_rotated_strided,
    shape=rotation_shape,
    probes=rotation_probes,
    example=_example,
    own_dtypes={1: (torch.float32,), 2: (torch.float32,)},
)
COMPLEX_ROPE = Op(
    "complex_rope",
    eager=rotated_complex,
    shape=complex_shape,
    probes=_complex_probes,
    example=_complex_example,
    own_dtypes={1: (torch.complex64,)},
)
