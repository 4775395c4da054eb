"""For the few rows of a decoding step: a gated MLP up to its last projection, and attention's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from portable_fusions import dispatch
from portable_fusions.ops.probes import Probes
from portable_fusions.ops.swiglu import GEGLU, PACKED_SWIGLU, SWIGLU
from portable_fusions.spec import MOST_DECODED_ROWS, Arguments, Op, Shape, Tensors, Unsupported

_PROBED_COLUMNS = 72


def linear_swiglu(
    x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor
) -> torch.Tensor:
    """``F.silu(F.linear(x, gate_weight)) * F.linear(x, up_weight)``, with eager's bits.

    Up to 16 rows of bf16 or fp16 take one launch, on the shapes where that proves identical and
    faster on this device. More rows run eager.
    """
    return dispatch.run(LINEAR_SWIGLU, (x, gate_weight, up_weight))


def _eager(glu: Op, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    return glu.eager(*[F.linear(x, weight) for weight in weights])  # type: ignore[no-any-return]


def _shape(glu: Op, x: Shape, *weights: Shape) -> Shape:
    if not x or 0 in x or len(set(weights)) > 1 or weights[0][1:] != x[-1:]:
        raise Unsupported("x is empty, or the weights are not matrices of one shape that fit it")
    return glu.shape(*[(*x[:-1], weight[0]) for weight in weights])


def _probes(packed: bool, dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    for x, gate, up in _operands(Probes(dtype), width or 128):
        yield ((x, torch.cat([gate, up])) if packed else (x, gate, up)), ()


def _operands(make: Probes, depth: int) -> Iterator[Tensors]:
    rows = MOST_DECODED_ROWS
    shape = (rows + 2 * _PROBED_COLUMNS, depth)

    def parts(values: torch.Tensor) -> Tensors:
        return tuple(map(torch.clone, values.split([rows, _PROBED_COLUMNS, _PROBED_COLUMNS])))

    # Each product has its negative far away, so a sum holds only the roundings made on the way.
    values, half = make.normal(*shape, std=1e4 / math.sqrt(depth)), depth // 2
    values[:, :half] = values[:, depth - half :].flip(-1)
    values[:rows, :half] *= -1
    if depth % 2:
        values[:rows, half] = 0
    yield parts(values)
    yield parts(make.normal(*shape, std=1.5 * depth**-0.25))
    values = make.normal(*shape, std=depth**-0.25)
    values[rows:, depth // 3] = make.refolded(make.specials(), len(values) - rows)[0]
    yield parts(values)

    # Under an identity matrix, each finite value of the dtype reaches the activation as it is.
    side = min(rows, 2 ** (depth.bit_length() - 1))
    gate = make.every_value().nan_to_num(0.0, 0.0, 0.0).view(-1, side)
    yield torch.eye(side, dtype=gate.dtype, device="cpu"), gate, torch.ones_like(gate)


def _refit(probe: Tensors, live: Tensors, *results: Shape) -> Iterator[Tensors]:
    """The BLAS chooses its order by the whole shape, so a probe's weight is repeated to fill it."""
    (x, weight, *_), depth = probe, live[0].shape[-1]
    if len(weight) > 2 * _PROBED_COLUMNS:  # the identity's sums are exact in any order
        yield tuple(F.pad(tensor, (0, depth - x.shape[-1])) for tensor in probe)
        return
    # With an odd period, the halves of a packed weight differ. The weights share their memory.
    counts = [len(each) for each in live[1:]]
    pool = weight[torch.arange(max(counts) + 16, device=weight.device) % (_PROBED_COLUMNS - 1)]
    x = x[: math.prod(results[0][:-1])].view(live[0].shape)
    yield x, *(pool[8 * position :][:count] for position, count in enumerate(counts))


def _example(packed: bool, make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return example(packed, make, min(tokens, 8), width, width), ()


def example(
    packed: bool, make: Callable[..., torch.Tensor], rows: int, columns: int, depth: int
) -> Tensors:
    """Operands whose projections have a standard deviation of one."""
    shapes = [(2 * columns, depth)] if packed else [(columns, depth)] * 2
    return make(rows, 1, depth), *(make(*shape) * depth**-0.5 for shape in shapes)


def _qkv_shapes(x: Shape, *weights: Shape) -> tuple[Shape, ...]:
    if not x or any(0 in weight or weight[1:] != x[-1:] for weight in weights):
        raise Unsupported("the weights are not matrices that fit x, or one is empty")
    return tuple((*x[:-1], weight[0]) for weight in weights)


def _qkv_probes(dtype: torch.dtype, width: int | None) -> Iterator[Arguments]:
    for x, first, second in _operands(Probes(dtype), width or 128):
        yield (x, first, second, first.flip(0)), ()


def _qkv_example(make: Callable[..., torch.Tensor], tokens: int, width: int) -> Arguments:
    return qkv_example(make, min(tokens, 8), width, width), ()


def qkv_example(make: Callable[..., torch.Tensor], rows: int, columns: int, depth: int) -> Tensors:
    """Four queries to a key."""
    counts = columns, -(-columns // 4), -(-columns // 4)
    return make(rows, 1, depth), *(make(count, depth) * depth**-0.5 for count in counts)


def _after_projections(name: str, glu: Op) -> Op:
    packed = glu is PACKED_SWIGLU
    return Op(
        name,
        calls=("linear", *glu.calls),
        eager=functools.partial(_eager, glu),
        shape=functools.partial(_shape, glu),
        probes=functools.partial(_probes, packed),
        example=functools.partial(_example, packed),
        refit=_refit,
        uses_blas=True,
    )


LINEAR_SWIGLU = _after_projections("linear_swiglu", SWIGLU)
PACKED_LINEAR_SWIGLU = _after_projections("packed_linear_swiglu", PACKED_SWIGLU)
LINEAR_GEGLU = _after_projections("linear_geglu", GEGLU)
LINEAR_QKV = Op(
    "linear_qkv",
    calls=("linear",),
    eager=lambda x, *weights: tuple(F.linear(x, weight) for weight in weights),
    shape=lambda *shapes: _qkv_shapes(*shapes)[0],
    probes=_qkv_probes,
    example=_qkv_example,
    results=3,
    own_shapes=_qkv_shapes,
    refit=_refit,
    uses_blas=True,
)
