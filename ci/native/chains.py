"""The cases to compile: the library's own, and chains with the primitives that those lack."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from portable_fusions.cli.workloads.cases import CASES, PRIMITIVES, Case
from portable_fusions.cli.workloads.chains import Make
from portable_fusions.runtime.fused import Fused
from portable_fusions.spec import Tensors


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table) * 1.5


def embedding_layer_norm(table: Tensor, ids: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return F.layer_norm(F.embedding(ids, table) + x, weight.shape, weight)


def tabled_pow(x: Tensor) -> Tensor:
    return x**1.7 + x % 3


def powers(x: Tensor) -> Tensor:
    return x**1 + x**0.5 + x**-0.5 + x**-1 + x**-2


def differences(x: Tensor, y: Tensor) -> Tensor:
    return torch.sub(torch.rsub(1.5 - x, y, alpha=0.3), y, alpha=0.3).abs() - x


def quotients(x: Tensor, y: Tensor) -> Tensor:
    return F.leaky_relu(torch.addcmul(x / y, x, y.reciprocal(), value=0.3))


def masks(x: Tensor, y: Tensor) -> Tensors:
    some = torch.logical_or(torch.logical_and(x < y, x >= 0.5), torch.logical_not(y == 2))
    others = torch.logical_xor(~(x > 3) * (y <= 4), (x != y) + some)
    return torch.where(some, x, torch.minimum(x, y).clamp(min=0.1)).masked_fill(others, 0.3), some


def integers(i: Tensor, j: Tensor) -> Tensor:
    total = torch.sub(torch.add(-i, j, alpha=3), i**3, alpha=5) * j
    return ((total & i) | ~j) ^ total.clamp(-9, 9)


def casts(x: Tensor, i: Tensor) -> Tensors:
    return x.to(torch.int16) + i.to(torch.int16), i.bool() * x + i.to(x.dtype)


def through_fp16(x: Tensor, y: Tensor) -> Tensor:
    return (x.float() + y).half()


def counts(x: Tensor, i: Tensor) -> Tensors:
    return (x > 0).sum(-1), i.amax(-1)


def floored(i: Tensor) -> Tensor:
    return i // 3 + i % 5 + torch.div(i, 7, rounding_mode="floor")


def weighted_rows(table: Tensor, ids: Tensor) -> Tensor:
    return (table * 1.5)[ids.expand(4, -1)].sum(0)


def down_columns(x: Tensor) -> Tensors:
    return torch.linalg.vector_norm(x, dim=1), x.amax(1) + x.mean(1)


def transposed(x: Tensor, y: Tensor) -> Tensor:
    return y + x.view(1, -1, x.shape[1]).mT


def head_layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x.unflatten(-1, (-1, 64)), (64,))


def padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, 64), value=0.5)


def in_place(x: Tensor, y: Tensor) -> Tensor:
    return x.mul_(y).add_(y)


def wide_rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _case(function: Callable[..., Any], pattern: str) -> Case:
    """x: tokens; i: those as integers; w: a weight; t: a table of such rows; n: its indices."""

    def example(make: Make, tokens: int, width: int) -> Tensors:
        x = make(1, tokens, width)
        others = {"w": make(width), "t": make(8, width), "n": x.new_zeros(1, tokens).long()}
        return tuple({"x": x, "i": x.int(), **others}[each].clone() for each in pattern)

    return Case(Fused(function.__name__, function), example)


ALL = {
    case.name: case
    for case in (
        *CASES,
        *PRIMITIVES,
        _case(embedding, "tn"),
        _case(embedding_layer_norm, "tnxw"),
        _case(tabled_pow, "x"),
        _case(powers, "x"),
        _case(differences, "xx"),
        _case(quotients, "xx"),
        _case(masks, "xx"),
        _case(integers, "ii"),
        _case(casts, "xi"),
        _case(through_fp16, "xx"),
        _case(counts, "xi"),
        _case(floored, "i"),
        _case(weighted_rows, "tn"),
        _case(down_columns, "x"),
        _case(transposed, "xx"),
        _case(head_layer_norm, "x"),
        _case(padded, "x"),
        _case(in_place, "xx"),
        _case(wide_rms_norm, "x"),
    )
}

# Between them they have each template, each way to reduce a row, twins, a table and a gather.
QUICK = (
    *("swiglu", "gated_residual", "layer_norm_modulate", "rms_norm_rope", "half_rope"),
    *("residual_llama_rms_norm", "cast_rms_norm_complex_rope", "packed_geglu", "amax"),
    *("embedding", "weighted_rows", "tabled_pow", "masks", "integers", "transposed"),
    *("linear_swiglu", "linear_qkv", "append_keys_values"),
)
