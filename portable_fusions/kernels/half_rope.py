"""The rotation of split halves, for queries and keys in one launch. r() rounds to their dtype."""

import math

import triton
import triton.language as tl

from portable_fusions.kernels.common import Tuning, as_int32, entry_point, load, rounded, seek
from portable_fusions.kernels.rowwise import places
from portable_fusions.layout import NOT_DENSE, WIDEST_ACCESS
from portable_fusions.spec import Call, Kernel, Launch, Unsupported

WIDEST_HEAD = 1024


# fmt: off
@triton.jit
def turn(
    program: tl.tensor, tokens: tl.tensor, length: tl.tensor, heads: tl.tensor,
    operands: tl.tuple, cos: tl.tuple, sin: tl.tuple,
    WIDTH: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """Turn BLOCK heads, counted token by token. Any beyond the last repeat it."""
    out, out_batch, out_head, out_row, x, x_batch, x_head, x_row = operands
    DTYPE: tl.constexpr = out.dtype.element_ty
    line = tl.minimum(program * BLOCK + tl.arange(0, BLOCK), tokens * heads - 1)
    batch, row, head = places(line, length, heads)
    out = seek(out, out_batch, out_row, (batch, row, head * out_head), VECTOR)
    x = seek(x, x_batch, x_row, (batch, row, head * x_head), VECTOR)

    at = tl.arange(0, PADDED)[None, :]
    inside = at < HALF
    cosines = seek(cos[0], cos[1], cos[2], (batch, row, 0), VECTOR) + at
    sines = seek(sin[0], sin[1], sin[2], (batch, row, 0), VECTOR) + at
    a, b = load(x + at, inside), load(x + HALF + at, inside)
    c0, c1 = load(cosines, inside), load(cosines + HALF, inside)
    s0, s1 = load(sines, inside), load(sines + HALF, inside)
    first = rounded(a * c0, DTYPE, GUARD) - rounded(b * s0, DTYPE, GUARD)
    second = rounded(b * c1, DTYPE, GUARD) + rounded(a * s1, DTYPE, GUARD)
    tl.store(out + at, rounded(first, DTYPE, GUARD), inside)
    tl.store(out + HALF + at, rounded(second, DTYPE, GUARD), inside)
    if 2 * HALF < WIDTH:
        rest = 2 * HALF + tl.arange(0, REST)[None, :]
        tl.store(out + rest, tl.load(x + rest, rest < WIDTH), rest < WIDTH)


@entry_point
def half_rope(
    q_out: tl.tensor, k_out: tl.tensor, q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    q_programs: tl.int32, tokens: tl.int32, length: tl.int32, q_heads: tl.int32, k_heads: tl.int32,
    q_out_batch: tl.int32, q_out_head: tl.int32, q_out_row: tl.int32,
    k_out_batch: tl.int32, k_out_head: tl.int32, k_out_row: tl.int32,
    q_batch: tl.int32, q_head: tl.int32, q_row: tl.int32,
    k_batch: tl.int32, k_head: tl.int32, k_row: tl.int32,
    cos_batch: tl.int32, cos_row: tl.int32, sin_batch: tl.int32, sin_row: tl.int32,
    WIDTH: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr, REST: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK: tl.constexpr, GUARD: tl.constexpr,
) -> None:
    """r(r(a * c0) - r(b * s0)) and r(r(b * c1) + r(a * s1)), and then the rest of the head.

    a and b are a head's first HALF elements and its next; c0, c1 and s0, s1 are the tables' halves.
    """
    program = tl.program_id(0)
    cosines, sines = (cos, cos_batch, cos_row), (sin, sin_batch, sin_row)
    if program < q_programs:
        queries = (q_out, q_out_batch, q_out_head, q_out_row, q, q_batch, q_head, q_row)
        turn(program, tokens, length, q_heads, queries, cosines, sines,
             WIDTH, HALF, PADDED, REST, VECTOR, BLOCK, GUARD)
    else:
        keys = (k_out, k_out_batch, k_out_head, k_out_row, k, k_batch, k_head, k_row)
        turn(program - q_programs, tokens, length, k_heads, keys, cosines, sines,
             WIDTH, HALF, PADDED, REST, VECTOR, BLOCK, GUARD)
# fmt: on


def kernel(op: str, tuning: Tuning) -> Kernel:
    """For ``[batch, heads, tokens, width]`` and tables of ``[batch or 1, tokens, turned]``."""

    def plan(call: Call) -> Launch:
        q, k, cos, _ = call.inputs
        (batch, _, length, width), half = q.shape, cos.shape[-1] // 2
        views = (*call.outs, *call.inputs)
        if any(view.strides[-1] != 1 for view in views):
            raise Unsupported(NOT_DENSE)
        if width > WIDEST_HEAD:
            raise Unsupported(f"width {width} is above {WIDEST_HEAD}")
        strides = [
            stride * (size > 1)
            for view in views
            for size, stride in zip(view.shape[:-1], view.strides, strict=False)
        ]
        alignment = math.gcd(WIDEST_ACCESS, *(view.alignment for view in views))
        if alignment < q.dtype.itemsize:
            raise Unsupported("a tensor is not aligned to its own dtype")
        vector = math.gcd(alignment // q.dtype.itemsize, half, width, *strides)
        padded, rest = (triton.next_power_of_2(max(1, n)) for n in (half, width - 2 * half))
        block = max(1, 4 * tuning.block * tuning.depth // max(padded, rest))
        heads, tokens = (q.shape[1], k.shape[1]), batch * length
        q_programs, k_programs = (-(-tokens * count // block) for count in heads)
        as_int32(tokens * max(heads) + block)
        return Launch(
            half_rope,
            programs=q_programs + k_programs,
            numbers=as_int32(q_programs, tokens, length, *heads, *(s // vector for s in strides)),
            constants={
                **{"WIDTH": width, "HALF": half, "PADDED": padded, "REST": rest},
                **{**tuning.constants(vector), "BLOCK": block},
            },
            options=tuning.options(),
            facts=(half,),
        )

    return Kernel(op, plan)
