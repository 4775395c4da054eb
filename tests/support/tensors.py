"""Hypothesis strategies for tensors of any layout, whose memory ends with their last element."""

import math

import torch
from hypothesis import strategies as st

SEEDS = st.randoms(use_true_random=True).map(lambda random: random.getrandbits(32))
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -6e-8, 65504.0, 1e4]


def usually(common, *rare):
    return st.sampled_from([common] * 3 * len(rare) + list(rare))


@st.composite
def values(draw, count, dtype, device):
    generator = torch.Generator().manual_seed(draw(SEEDS))
    parts = count * (1 + dtype.is_complex)
    made = torch.randn(parts, generator=generator) * draw(usually(1.0, 1e-3, 50.0))
    for special in draw(st.lists(st.sampled_from(SPECIALS), max_size=2)) if parts else ():
        made[draw(st.integers(0, parts - 1))] = special
    made = torch.view_as_complex(made.view(count, 2)) if dtype.is_complex else made
    return made.to(device, dtype)


@st.composite
def views(draw, shape, dtype, device, *, may_overlap=True):
    """Permuted, padded, stepped, expanded and offset."""
    strides, extent, axes = [0] * len(shape), 1, list(range(len(shape)))
    order = draw(usually("plain", "outer", "outer", "any"))
    if order != "plain":
        fixed = axes[-1:] if order == "outer" else []
        axes = [*draw(st.permutations([axis for axis in axes if axis not in fixed])), *fixed]
    is_dense = draw(st.booleans())
    for axis in reversed(axes):
        if may_overlap and not is_dense and axis != axes[-1] and draw(usually(False, True)):
            continue
        strides[axis] = extent
        extent *= max(shape[axis], 1)
        if not is_dense:
            extent = extent * draw(usually(1, 2)) + draw(usually(0, 1, 4, 8))
    offset = draw(usually(0, 1, 2, 4, 8))
    last = sum(stride * max(size - 1, 0) for stride, size in zip(strides, shape, strict=True))
    return draw(values(offset + last + 1, dtype, device)).as_strided(shape, strides, offset)


@st.composite
def broadcasting_to(draw, outer):
    shape = [draw(usually(size, 1)) for size in outer]
    return shape[draw(usually(0, 1)) :]
