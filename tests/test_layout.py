import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from portable_fusions import layout
from portable_fusions.verify import bits

BUFFER = torch.arange(400, dtype=torch.int16)
axes = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), min_size=1, max_size=3)
views = st.builds(
    lambda axes, offset: BUFFER.as_strided(*zip(*axes, strict=True), offset),
    axes,
    st.integers(0, 40),
)


@given(views, views)
@settings(max_examples=400)
def test_overlap_is_exact(a, b):
    assert layout.overlap(a, b) == bool(set(a.flatten().tolist()) & set(b.flatten().tolist()))


@given(views)
def test_self_overlap_is_never_missed(view):
    repeats = len(set(view.flatten().tolist())) < view.numel()
    assert layout.may_overlap_itself(view.shape, view.stride()) or not repeats


@pytest.mark.parametrize(
    ("a", "b", "count"), [(0.0, -0.0, 1), (torch.nan, -torch.nan, 0), (torch.nan, torch.inf, 1)]
)
def test_zeros_differ_by_sign_and_nans_only_by_position(a, b, count):
    ours, theirs = torch.ones(2, 3, 700_001).unbind()  # large enough to be compared in chunks
    ours[-1, -1], theirs[-1, -1] = a, b
    assert bits.count_differences(ours, theirs) == count
