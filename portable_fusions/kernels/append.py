"""Copies a layer's keys and values, each with one more token, in one launch."""

import math

import triton
import triton.language as tl

from portable_fusions import layout
from portable_fusions.kernels.common import Tuning, as_int32, entry_point, seek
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

WIDEST_HEAD = 1024
_ENOUGH_PROGRAMS = 2048


# fmt: off
@entry_point
def append_keys_values(
    keys_out: tl.tensor, values_out: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key: tl.tensor, value: tl.tensor,
    length: tl.int32, parts: tl.int32, heads: tl.int32, out_row: tl.int32,
    key_batch: tl.int32, key_head: tl.int32, value_batch: tl.int32, value_head: tl.int32,
    WIDTH: tl.constexpr, PADDED: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """A head's ``length`` rows go to ``parts`` programs in turn. The first adds the new row."""
    line, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    first = line.to(tl.int64) * length
    at = tl.arange(0, PADDED)[None, :]
    for start in range(part * BLOCK, length, parts * BLOCK):
        rows = start + tl.arange(0, BLOCK)
        inside = (rows < length)[:, None] & (at < WIDTH)
        source, target = (first, rows, 0), (first + line, rows, 0)
        ks = tl.load(seek(keys, WIDTH // VECTOR, WIDTH // VECTOR, source, VECTOR) + at, inside)
        vs = tl.load(seek(values, WIDTH // VECTOR, WIDTH // VECTOR, source, VECTOR) + at, inside)
        tl.store(seek(keys_out, out_row, out_row, target, VECTOR) + at, ks, inside)
        tl.store(seek(values_out, out_row, out_row, target, VECTOR) + at, vs, inside)
    if part == 0:
        # As large a tile as above, so that its accesses are as wide.
        slots = tl.arange(0, BLOCK)
        is_new = (slots == 0)[:, None] & (at < WIDTH)
        head, end = (line // heads, line % heads + slots, 0), (first + line, length + slots, 0)
        k = tl.load(seek(key, key_batch, key_head, head, VECTOR) + at, is_new)
        v = tl.load(seek(value, value_batch, value_head, head, VECTOR) + at, is_new)
        tl.store(seek(keys_out, out_row, out_row, end, VECTOR) + at, k, is_new)
        tl.store(seek(values_out, out_row, out_row, end, VECTOR) + at, v, is_new)
# fmt: on


def _with_length(tensors: Tensors, scalars: Scalars) -> Arguments:
    return tensors, (tensors[0].shape[2],)


def _has_rows_apart(view: View, row: int) -> bool:
    """Whether all its rows follow each other at this stride."""
    strides = (*layout.dense((*view.shape[:-1], row), view.dtype).strides[:-1], 1)
    axes = zip(view.shape, view.strides, strides, strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in axes)


def kernel(op: str, tuning: Tuning) -> Kernel:
    """A launch takes the length as its one scalar, and is right for any. Only its speed varies."""

    def plan(call: Call) -> Launch:
        keys, values, *new = call.inputs
        (batch, heads, length, width), out_row = keys.shape, call.out.strides[2]
        rows = *((out, out_row) for out in call.outs), (keys, width), (values, width)
        if not all(_has_rows_apart(*each) for each in rows):
            raise Unsupported("the keys or the values are not contiguous")
        if width > 1 and any(view.strides[-1] != 1 for view in new):
            raise Unsupported(layout.NOT_DENSE)
        if width > WIDEST_HEAD:
            raise Unsupported(f"width {width} is above {WIDEST_HEAD}")
        alignment = math.gcd(*(view.alignment for view in (*call.outs, *call.inputs)))
        if alignment < keys.dtype.itemsize:
            raise Unsupported("a tensor is not aligned to its own dtype")
        strides = [view.strides[axis] * (view.shape[axis] > 1) for view in new for axis in (0, 1)]
        vector = math.gcd(alignment // keys.dtype.itemsize, width, out_row, *strides)
        padded = triton.next_power_of_2(width)
        block = max(1, tuning.block * layout.WIDEST_ACCESS // keys.dtype.itemsize // padded)
        parts = min(-(-length // block), -(-_ENOUGH_PROGRAMS // (batch * heads)))
        as_int32(batch * heads * parts, 4 * length + block)  # for up to twice the length
        return Launch(
            append_keys_values,
            programs=batch * heads * parts,
            numbers=as_int32(parts, heads, *(each // vector for each in (out_row, *strides))),
            constants={
                "WIDTH": width,
                "PADDED": padded,
                **tuning.constants(vector),
                "BLOCK": block,
            },
            options=tuning.options(),
            prepare=_with_length,
        )

    return Kernel(op, plan)
