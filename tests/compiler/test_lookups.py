"""Indexing by a tensor, and the writes around it."""

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions.compiler import arranging
from tests.support import fusing
from tests.support.checks import assert_identical


@pytest.fixture
def indices(device):
    return torch.tensor([[3, 0, -10, 5], [9, -1, 1, 3]], device=device)


LOOKUPS = [
    lambda x, i: x[i] * 2,
    lambda x, i: x[:, i].exp(),
    lambda x, i: x[1:, i[0], None] + 1,
    lambda x, i: (x * x[0]).masked_fill(x[:, :1] > 0, 0.5)[i] + 1,
    lambda x, i: x.T.contiguous()[i],
    lambda x, i: F.layer_norm((x + 1)[i], (64,)),
]


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("function", LOOKUPS, ids=range(len(LOOKUPS)))
def test_one_kernel(function, fused, randn, indices):
    fused(function, randn(10, 64), indices)


def test_gather(fused, randn, indices):
    def function(x, i):
        picked = x.sigmoid().gather(1, i)
        return picked / (picked.sum(-1, keepdim=True) + 1e-20)

    fused(function, randn(3, 64).float(), indices.abs())


@pytest.mark.parametrize("many", [1, 2**18])
def test_masking_weighting_and_summing_are_one_kernel(many, fused, randn, indices, monkeypatch):
    def function(rows, mask, weights, i):
        return (rows.masked_fill(mask, 0.0) * weights[:, None])[i].sum(1)

    monkeypatch.setattr(arranging, "MANY_RESULTS", many)
    fused(function, randn(10, 64), randn(10, 1) > 0, randn(10), indices)


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x, i: x[i // 2] * 2, 2),
        (lambda x, i: (x[i.flatten()] * 2)[i[0, :2]] + 1, 2),
        (lambda x, i: (x * 2).sum(-1)[i] + 1, 2),
        (lambda x, i: torch.cat([x[:4].exp(), x[4:] * 2])[i] + 1, 3),
    ],
    ids=["computed indices", "a lookup", "a sum", "a concatenation"],
)
def test_what_is_written_out_first(function, launches, fused, randn, indices):
    fused(function, randn(10, 64), indices, launches=launches)


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("bad", [10, -11])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: (x * 2)[i].sum(0),
        lambda x, i: x[i][i[:1] * 0] * 2,
        lambda x, i: torch.ones_like(x)[i] * 2,
        lambda x, i: x.gather(0, i[:, None]) * 2,
    ],
    ids=["summed", "in part", "of a constant", "gather"],
)
def test_a_bad_index_fails(function, bad, randn, device):
    if device.type != "cpu":
        pytest.skip("a device's assertion ends its context")
    fast, x, good = pf.fuse(function), randn(10, 64), torch.tensor([3, 4])
    for _ in range(2):
        fast(x, good)
    assert pf.explain(fast, x, good).kernel
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        fast(x, torch.tensor([3, bad]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
def test_integers_are_divided_downwards(fused, device, dtype):
    def function(i):
        return i // 3, i % 7, torch.div(i, 8, rounding_mode="floor")

    fused(function, torch.arange(-128, 128, device=device).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_halves_are_divided_downwards(fused, randn):
    fused(lambda x: x // -0.7 + x % 5, randn(4, 64) * 9)


def gated(x, weight, mask):
    product = F.linear(x, weight)
    return F.silu(product.masked_fill_(mask, 0.0).add_(x)) * 2, product


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(
    ("function", "stores"),
    [
        (lambda *given: gated(*given)[0], 1),
        (gated, 2),
        (lambda *given: tuple(each[1:] for each in gated(*given)), 2),
        (lambda *given: F.linear(*gated(*given)), 2),
    ],
    ids=["unread", "returned", "a view is returned", "read by eager"],
)
def test_a_write_to_a_product_is_stored_only_if_it_is_read(function, stores, fused, randn):
    source = fused(function, randn(4, 64), randn(64, 64), randn(4, 1) > 0).source
    assert source.count("tl.store") == stores


@pytest.mark.usefixtures("unprobed")
def test_a_chain_waits_for_a_put_into_other_memory(fused, randn, device):
    def function(x, weight, order):
        rows = F.linear(x, weight).add_(x) * 2
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order), device=order.device)
        return rows[inverse].view(2, 2, 64).sum(1)

    fused(function, randn(4, 64), randn(64, 64), torch.tensor([2, 0, 3, 1], device=device))


def put_after_a_read(x, weight, i):
    product = F.linear(x, weight)
    before = product * 2 + 1
    product.contiguous()[i] = 0.0
    return before, product.exp() * 2


def write_between_two_reads(x, weight, i):
    product = F.linear(x, weight)
    before = product[i]
    product.reshape(-1).mul_(3).add_(1)
    return F.linear(product, weight), before + 1


def write_to_what_may_be_an_input(x, weight, i):
    x.contiguous().mul_(2).add_(1)
    return F.linear(x, weight)


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(
    "function", [put_after_a_read, write_between_two_reads, write_to_what_may_be_an_input]
)
def test_reads_and_writes_of_one_memory_keep_their_order(function, randn, device):
    fast, x, given = (
        pf.fuse(function),
        randn(4, 64),
        (randn(64, 64), torch.tensor([1, 2]).to(device)),
    )
    for _ in range(3):
        for pair in zip(fast(x.clone(), *given), function(x.clone(), *given), strict=True):
            assert_identical(*pair)
    assert pf.explain(fast, x, *given).kernel


@pytest.mark.usefixtures("unprobed")
def test_lookups_in_a_part_and_in_the_whole_are_told_apart(randn, device):
    def function(a, b, i, j):
        whole = torch.cat([a, b])
        return whole[:2][i] + whole[j]

    fast, low = pf.fuse(function), torch.tensor([0, 1], device=device)
    for j in (low, low, low + 2):
        made = fusing.check(fast, function, (randn(2, 64), randn(2, 64), low, j))
    assert any(kernel for kernel, _ in made)


def through_a_chunk(x, weight):
    y = x @ weight
    a, b = y.chunk(2, -1)
    y += 1
    return a.sigmoid() * b


def through_a_cast(x, weight):
    y = x @ weight
    same = y.to(x.dtype)
    y *= 3
    return same + 1


def through_an_earlier_write(x, weight):
    y = x @ weight
    same = y.add_(1)
    y.mul_(2)
    return same + 1


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("function", [through_a_chunk, through_a_cast, through_an_earlier_write])
def test_a_write_reaches_an_alias_that_was_taken_before_it(function, randn):
    assert fusing.launches(function, (randn(4, 64), randn(64, 64)))
