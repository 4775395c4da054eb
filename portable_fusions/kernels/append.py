"""Copies a layer's keys and values, each with one more token, in one launch."""

import math

import triton
import triton.language as tl

from portable_fusions import layout
from portable_fusions.kernels.common import entry_point, seek
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.spec import Call, Launch, Unsupported, View, as_int32

_WIDEST_HEAD = 1024
_ENOUGH_PROGRAMS = 2048


# fmt: off
@entry_point
def append_keys_values(
    keys_out: tl.tensor, values_out: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key: tl.tensor, value: tl.tensor,
    length: tl.int32, parts: tl.int32, heads: tl.int32, out_row: tl.int32,
    key_batch: tl.int32, key_head: tl.int32, value_batch: tl.int32, value_head: tl.int32,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """A head's ``length`` rows go to ``parts`` programs in turn. The first adds the new row."""
    line, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    first = line.to(tl.int64) * length
    ROW: tl.constexpr = WIDTH // VECTOR
    at = tl.arange(0, PADDED)[None, :]
    for start in range(part * BLOCK, length, parts * BLOCK):
        rows = start + tl.arange(0, BLOCK)
        inside = (rows < length)[:, None] & (at < WIDTH)
        source, target = (first, rows), (first + line, rows)
        ks = tl.load(seek(keys, (ROW, ROW), source, VECTOR) + at, inside)
        vs = tl.load(seek(values, (ROW, ROW), source, VECTOR) + at, inside)
        tl.store(seek(keys_out, (out_row, out_row), target, VECTOR) + at, ks, inside)
        tl.store(seek(values_out, (out_row, out_row), target, VECTOR) + at, vs, inside)
    if part == 0:
        # As large a tile as above, so that its accesses are as wide.
        slots = tl.arange(0, BLOCK)
        is_new = (slots == 0)[:, None] & (at < WIDTH)
        head, end = (line // heads, line % heads + slots), (first + line, length + slots)
        k = tl.load(seek(key, (key_batch, key_head), head, VECTOR) + at, is_new)
        v = tl.load(seek(value, (value_batch, value_head), head, VECTOR) + at, is_new)
        tl.store(seek(keys_out, (out_row, out_row), end, VECTOR) + at, k, is_new)
        tl.store(seek(values_out, (out_row, out_row), end, VECTOR) + at, v, is_new)
# fmt: on


def _has_rows_apart(view: View, row: int) -> bool:
    """Whether all its rows follow each other at this stride."""
    strides = (*layout.dense((*view.shape[:-1], row), view.dtype).strides[:-1], 1)
    axes = zip(view.shape, view.strides, strides, strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in axes)


def plan(call: Call, tuning: Tuning) -> Launch:
    """The launch's first number is the length. It is right for any, and only its speed varies."""
    keys, values, *new = call.inputs
    if len(keys.shape) != 4 or values.shape != keys.shape or 0 in keys.shape:
        raise Unsupported("keys and values are not both [batch, heads, tokens, width]")
    (batch, heads, length, width), out_row = keys.shape, call.outs[0].strides[2]
    if any(view.shape != (batch, heads, 1, width) for view in new):
        raise Unsupported("what is appended is not one token for each head")
    rows = *((out, out_row) for out in call.outs), (keys, width), (values, width)
    if not all(_has_rows_apart(*each) for each in rows):
        raise Unsupported("the keys or the values are not contiguous")
    if width > 1 and any(view.strides[-1] != 1 for view in new):
        raise Unsupported("the last axis of what is appended is not contiguous")
    if width > _WIDEST_HEAD:
        raise Unsupported(f"width {width} is above {_WIDEST_HEAD}")
    alignment = math.gcd(*(view.alignment for view in (*call.outs, *call.inputs)))
    strides = [view.strides[axis] * (view.shape[axis] > 1) for view in new for axis in (0, 1)]
    vector = math.gcd(alignment // keys.dtype.itemsize, width, out_row, *strides)
    padded = triton.next_power_of_2(width)
    block = max(1, tuning.block * layout.WIDEST_ACCESS // keys.dtype.itemsize // padded)
    parts = min(-(-length // block), -(-_ENOUGH_PROGRAMS // (batch * heads)))
    as_int32(batch * heads * parts, 4 * length + block)  # for up to twice the length
    return Launch(
        append_keys_values,
        programs=batch * heads * parts,
        pointers=call.pointers(),
        numbers=as_int32(length, parts, heads, *(each // vector for each in (out_row, *strides))),
        options=tuning.options(),
        constants={"WIDTH": width, "PADDED": padded, "VECTOR": vector, "BLOCK": block},
    )
