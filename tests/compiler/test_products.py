"""The copies and additions that eager does inside a product join the kernels around it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import portable_fusions as pf
from portable_fusions.runtime import opening
from tests.support import fusing
from tests.support.checks import assert_identical

pytestmark = pytest.mark.usefixtures("unprobed", "cuda_order")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolutions_bias_joins_the_next_kernel(layout, fused, randn):
    x = randn(2, 8, 5, 6).contiguous(memory_format=layout)
    decision = fused(lambda x, w, b: F.silu(F.conv2d(x, w, b)), x, randn(16, 8, 3, 3), randn(16))
    assert decision.kernel == "add_silu"


def test_a_transposed_input_is_written_as_the_convolution_needs_it(fused, randn):
    decision = fused(lambda x, w: F.conv1d((x * 2).mT, w), randn(1, 40, 32), randn(8, 32, 3))
    assert "in_tile" in decision.source


def test_a_wrong_guess_at_what_eager_does_inside_is_caught(randn, checks, monkeypatch):
    def misread(x, weight, bias, *rest):
        return None if bias is None else torch.convolution(x, weight, None, *rest)

    monkeypatch.setitem(opening._SPELLINGS, "convolution", misread)
    args = randn(2, 8, 9, 9), randn(8, 8, 3, 3), randn(8)
    monkeypatch.setattr(opening, "has_steps_inside", lambda *call: True)
    with pytest.warns(RuntimeWarning, match="is retired"):
        made = fusing.warm_call(lambda x, w, b: F.conv2d(x, w, b) * 3, args)
    assert [kernel for kernel, _ in made] == [None]


def test_a_batched_products_copies_are_made_by_their_producers(fused, randn):
    def function(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (F.relu(q), F.relu(k), v * 2))
        return q @ (k.mT @ v)

    fused(function, randn(2, 5, 3, 8), randn(2, 5, 3, 8), randn(2, 5, 3, 8), launches=3)


@pytest.mark.parametrize("rows", [[], [1], [0, 1, 2]])
def test_filling_whole_rows_in_place_skips_the_others(rows, fused, randn, device):
    mask = torch.zeros(3, 1, dtype=torch.bool, device=device)
    mask[rows] = True

    def function(x, y, mask):
        return torch.bmm(x, y).masked_fill_(mask, -2), x.masked_fill_(~mask, 3) * 2

    made = fusing.warm_call(function, (randn(2, 3, 8), randn(2, 8, 40), mask))
    assert any("masked_fill" in (kernel or "") for kernel, _ in made)
    decision = fused(lambda x, mask: x.masked_fill_(mask, -2), randn(2, 3, 40), mask)
    assert "apart" in decision.source


def attention(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias.permute(2, 0, 1)[None]) * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attentions_math_backend_is_fused_around_its_softmax(mode, randn):
    with sdpa_kernel(SDPBackend.MATH), mode():
        args = *(randn(1, 16, 6, 8) for _ in range(3)), randn(6, 6, 16)
        args[3][2], args[3][3, 1], args[3][4, 0, 0] = -math.inf, -math.inf, math.nan
        made = fusing.warm_call(attention, args)
    assert {"add_eq", "masked_fill"} <= {kernel for kernel, _ in made}


def test_a_fused_attention_stays_whole(fused, randn):
    def function(q, mask):
        return F.scaled_dot_product_attention(q * 2, q, q, mask > 0) + 1

    fused(function, randn(1, 2, 16, 16), randn(16, 16), launches=3)


def test_a_change_of_attentions_backend_is_followed(randn):
    fast, args = pf.fuse(attention), (*(randn(1, 2, 16, 8) for _ in range(3)), randn(2, 16, 16))
    args = *args[:3], args[3].permute(1, 2, 0)
    with sdpa_kernel(SDPBackend.MATH):
        fusing.check(fast, attention, args)
        assert len(fusing.check(fast, attention, args)) > 3
    assert "add_eq" not in dict(fusing.check(fast, attention, args))


def test_a_mask_that_is_a_parameter_gets_eagers_backend(randn):
    def function(q, k, bias):
        return F.scaled_dot_product_attention(q * 2, k, k, bias[..., : k.shape[2]]) + 1

    fast, bias = pf.fuse(function), torch.nn.Parameter(randn(1, 2, 4, 16))
    with torch.no_grad():
        for length in (1, 1, 8, 8, 16):
            args = randn(1, 2, 4, 16), randn(1, 2, length, 16), bias
            assert_identical(fast(*args), function(*args))
    assert pf.explain(fast, *args[:2], bias.detach()).kernel
