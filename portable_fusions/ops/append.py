"""A decoding step's key and value, appended to a layer's cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from portable_fusions.ops.probes import Probes
from portable_fusions.ops.rope import head_width
from portable_fusions.spec import Arguments, Op, Shape, Tensors, Unsupported


def _eager(
    keys: torch.Tensor, values: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> Tensors:
    return torch.cat([keys, key], dim=-2), torch.cat([values, value], dim=-2)


def _shape(keys: Shape, values: Shape, key: Shape, value: Shape) -> Shape:
    if len(keys) != 4 or values != keys or 0 in keys:
        raise Unsupported(
            "keys and values are not both [batch, heads, tokens, width], or are empty"
        )
    batch, heads, length, width = keys
    if not key == value == (batch, heads, 1, width):
        raise Unsupported("what is appended is not one token for each head")
    return batch, heads, length + 1, width


def _probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    make = Probes(dtype)
    width = width or 128
    for batch, heads, length in ((2, 3, 37), (1, 1, 1)):
        kept = make.normal(batch, heads, length, width), make.normal(batch, heads, length, width)
        packed = make.normal(batch, 1, 2 * heads, width).transpose(1, 2)
        yield (*kept, *packed.chunk(2, dim=1)), ()
    values = make.refolded(make.every_value(), width)[None, None]
    specials = make.refolded(make.specials(), width)[None, None, :1]
    yield (values, values.flip(-1), specials, specials.flip(-1)), ()


def _example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    head = head_width(width)
    return tuple(make(1, width // head, length, head) for length in (tokens, tokens, 1, 1)), ()


APPEND = Op(
    "append_keys_values",
    eager=_eager,
    shape=_shape,
    probes=_probes,
    example=_example,
    results=2,
    own_shapes=lambda *operands: (_shape(*operands),) * 2,
)
