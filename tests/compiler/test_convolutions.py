"""A convolution runs channels-last, or without its known zeros, where that has eager's bits."""

import math

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions.compiler import convolutions
from portable_fusions.verify import timing
from tests.support import fusing
from tests.support.checks import assert_identical
from tests.support.eager import ops


@pytest.fixture(autouse=True)
def small_ones_too(unprobed, checks, cuda_order, monkeypatch):
    monkeypatch.setattr(convolutions, "FEWEST_RESULTS", 1)


def operands(function, *args):
    """The input of each convolution that a call makes, and its weight."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*args)
    return [e.input_shapes[:2] for e in profile.events() if e.name == "aten::convolution"]


def checked(checks):
    return sum("convolution" in name for name in checks)


def is_channels_last(fast, *args):
    return "in_tile" in pf.explain(fast, *args).source


def block(x, first, second, bias):
    y = F.silu(F.conv2d(F.silu(x), first, bias, padding=1))
    return x + F.conv2d(y, second, bias, padding=1)


@pytest.fixture
def args(randn):
    return randn(2, 64, 16, 24), randn(64, 64, 3, 3) / 16, randn(64, 64, 3, 3) / 16, randn(64)


def warmed(function, args):
    fast = pf.fuse(function)
    for _ in range(3):
        assert_identical(fast(*args), function(*args))
    return fast


def test_a_shape_is_checked_only_when_its_layer_meets_it_again(args, checks):
    fast, (x, first, second, bias) = pf.fuse(block), args
    for weights in (second, first), (first, second), (first.clone(), second.clone()):
        fast(x, *weights, bias)
    assert not checked(checks)
    assert_identical(fast(*args), block(*args))
    assert checked(checks) == 1
    assert is_channels_last(fast, *args)
    made = [name for name, _ in fusing.check(fast, block, args)]
    assert sorted(made) == ["add", "add_silu", "clone", "clone", "silu"]


def test_a_weight_that_changes_leaves_no_stale_copy(args):
    fast, strides = warmed(block, args), args[1].stride()
    args[1].data.mul_(2)
    assert_identical(fast(*args), block(*args))
    assert is_channels_last(fast, *args)
    assert args[1].stride() == strides


def test_a_slower_form_is_not_taken(args, monkeypatch):
    monkeypatch.setattr(timing, "measure_speedup", lambda *contenders, **how: 0.9)
    assert not is_channels_last(warmed(block, args), *args)


@pytest.mark.parametrize("channels", [2, 64])
def test_another_order_of_the_sums_is_noticed(channels, randn, monkeypatch):
    if randn(1).device.type != "cpu":
        pytest.skip("needs a model of eager")
    monkeypatch.setattr(ops.cudnn, "reversed_ranks", (4, 5))
    args = randn(1, channels, 8, 8), *[randn(channels, channels, 3, 3)] * 2, randn(channels)
    assert not is_channels_last(warmed(block, args), *args)


def test_a_3d_convolution_of_one_frame_is_tried_next(randn, monkeypatch):
    if randn(1).device.type == "cpu":
        monkeypatch.setattr(ops.cudnn, "reversed_ranks", (4,))
        args = randn(2, 64, 8, 8), *[randn(64, 64, 3, 3) / 16] * 2, randn(64)
        assert operands(warmed(block, args), *args)[0] == [[2, 64, 1, 8, 8], [64, 64, 1, 3, 3]]
    else:  # a shape for which cuDNN 9 on Hopper needs it
        args = randn(2, 1280, 8, 8), *[randn(1280, 1280, 3, 3) / 64] * 2, randn(1280)
        assert pf.explain(warmed(block, args), *args).kernel


def test_the_verdict_is_for_one_setting_of_the_library(args, checks):
    fast = warmed(block, args)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for _ in range(2):
            assert_identical(fast(*args), block(*args))
    assert checked(checks) == 2
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        fast(*args), fast(*args)
        assert not is_channels_last(fast, *args)


def test_a_bias_waits_for_the_other_branch(args):
    def function(x, first, second, bias):
        return F.conv2d(x, first, bias) + F.conv2d(x, second, bias)

    assert fusing.launches(function, args).count("add") == 1


def test_a_bias_is_added_before_it_is_overwritten(args):
    def function(x, first, second, bias):
        y = F.conv2d(x, first, bias)
        return y + F.conv2d(x, second, bias.mul_(2))

    fast = pf.fuse(function)
    for _ in range(2):
        assert all(name for name, _ in fusing.check(fast, function, args))


def causal(x, weight, bias):
    return F.conv3d(F.pad(x * 2, (1, 1, 1, 1, 2, 0)), weight, bias)


def test_one_frame_after_zeros_takes_a_2d_convolution(randn):
    args = randn(1, 64, 1, 16, 24), randn(64, 64, 3, 3, 3), randn(64)
    fast = warmed(causal, args)
    assert operands(fast, *args) == [[[1, 64, 16, 24], [64, 64, 3, 3]]]
    args[1][3, 5, 0, 1, 1], args[1][7, 0, 1, 0, 0] = math.inf, math.nan
    assert_identical(fast(*args), causal(*args))
    assert fast(*args)[0, [3, 7]].isnan().all()


@pytest.mark.parametrize("channels", [1, 4])
def test_a_library_that_skips_its_own_padding_keeps_the_zeros(channels, randn, monkeypatch):
    def skipping(x, weight, stride, padding, *rest):
        result = stock(x, weight, stride, padding, *rest)
        return (
            result.nan_to_num(0, math.inf, -math.inf)
            if any(padding) and weight.isinf().any()
            else result
        )

    if randn(1).device.type != "cpu":
        pytest.skip("needs a model of eager")
    stock, args = (
        ops._products,
        (randn(1, 4, 1, 8, 8), randn(channels, 4, 3, 3, 3), randn(channels)),
    )
    monkeypatch.setattr(ops, "_products", skipping)
    fast = warmed(causal, args)
    args[1][0, 0, 2, 0, 0] = math.inf
    assert_identical(fast(*args), causal(*args))


def test_zeros_at_the_sides_become_its_own_padding(randn):
    args = randn(1, 64, 3, 16, 24), randn(64, 64, 3, 3, 3), randn(64)
    assert operands(warmed(causal, args), *args) == [[[1, 64, 5, 16, 24], [64, 64, 3, 3, 3]]]


PADDED = {
    "with ones": lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1), value=1.0), w),
    "unevenly": lambda x, w: F.conv2d(F.pad(x, (1, 2, 0, 1)), w, stride=2),
    "and cropped": lambda x, w: F.conv2d(F.pad(x, (1, 1, -1, 1)), w),
    "for two readers": lambda x, w: (F.conv2d(y := F.pad(x, (1, 1, 1, 1)), w), y),
    "and then changed": lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1)).add_(1), w),
    "before a change": lambda x, w: F.conv2d((F.pad(x, (1, 1, 1, 1)), x.mul_(2))[0], w),
    "in groups": lambda x, w: F.conv2d(F.pad(x, (2, 2, 2, 2)), w[:, :16], dilation=2, groups=4),
}


@pytest.mark.parametrize("name", PADDED)
def test_other_paddings_keep_their_values(name, args):
    fast, x, weight = pf.fuse(PADDED[name]), *args[:2]
    for _ in range(3):
        y, z = x.clone(), x.clone()
        torch.testing.assert_close(fast(y, weight), PADDED[name](z, weight), rtol=0, atol=0)
        assert_identical(y, z)
    assert pf.explain(fast, x, weight).kernel
