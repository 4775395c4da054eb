"""What becomes one kernel: views, concatenations, gathers, writes, and several results."""

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions.cli.workloads import cases
from tests.support.checks import assert_identical

pytestmark = pytest.mark.usefixtures("unprobed")


def into_slices(x, y):
    result = torch.empty_like(x)
    result[..., 0::2], result[..., 1::2] = x[..., 1::2] * 2, y[..., 0::2]
    return result


def on_a_temporary(x, y):
    total = x * 2
    total += y
    total[..., 32:] = 0.5
    return F.silu(total, inplace=True).clamp_(max=2)


def norm_then_halves(x, y):
    first, second = F.rms_norm(x, (64,)).chunk(2, -1)
    return x * y + torch.cat([-second, first], -1)


ONE_KERNEL = [
    lambda x, y: (x * y)[:, 1:, 8:40] + 1,
    lambda x, y: (x + y).transpose(1, 2).contiguous(),
    lambda x, y: (x[:1] * 2).expand_as(y) - y,
    lambda x, y: (x * y[0]).view(2, 5, 4, 16).transpose(1, 2).reshape(8, 80).exp(),
    lambda x, y: torch.cat([x.sin(), y], -1) * 2,
    lambda x, y: torch.stack([x, -y], -1).flatten(-2).float(),
    lambda x, y: (x * y).repeat_interleave(2, -1),
    lambda x, y: (x * y).repeat_interleave(3, 1),
    lambda x, y: (x * y).repeat(2, 1, 3, 2),
    lambda x, y: x.roll(32, -1) * y,
    lambda x, y: (x * y).roll((3, -1, 1), (0, 2, 2)),
    lambda x, y: F.pad(x * y, (0, 32), value=0.5),
    lambda x, y: (x + y, F.layer_norm(x + y, (64,))),
    lambda x, y: (x.sin(), x.cos() * y),
    lambda x, y: (x - x.mean(-1, True)) * (x - x.mean(-1, True)).square().mean(-1, True).rsqrt(),
    lambda x, y: F.layer_norm(F.rms_norm(x, (64,)) + y, (64,)),
    into_slices,
    on_a_temporary,
    norm_then_halves,
]


@pytest.mark.parametrize("function", ONE_KERNEL, ids=range(len(ONE_KERNEL)))
def test_one_kernel(function, fused, randn):
    fused(function, randn(2, 5, 64), randn(2, 5, 64))


@pytest.mark.parametrize(
    "case", [each for each in cases.CASES if each.is_traced], ids=lambda c: c.name
)
def test_chains_that_nobody_wrote_out(case, fused, randn):
    fused(case.fused.function, *case.example(randn, 3, 384))


def test_an_intermediate_with_a_second_user_is_written_out_once(fused, randn):
    def function(x, weight):
        total = x + 1
        return F.linear(F.silu(total) * x, weight) + total

    first, _ = fused(function, randn(4, 64), randn(64, 64), launches=2).source.split("\n\nimport")
    assert first.count("tl.store") == 2


def test_an_unknown_op_runs_between_two_kernels(fused, randn):
    decision = fused(lambda x: (x * 2 + 1).sort(-1)[0].exp() * x, randn(4, 64), launches=2)
    assert decision.kernel == "mul_add, exp_mul"


def test_a_chain_waits_for_a_product_in_its_middle(fused, randn):
    decision = fused(
        lambda x, w: F.silu(F.linear(x, w)) * F.linear(x, w.T), randn(4, 64), randn(64, 64)
    )
    assert decision.kernel == "silu_mul"


def test_equal_work_on_two_tensors_is_one_launch(fused, randn):
    fused(lambda q, k: (F.silu(q) * 2, F.silu(k) * 3), randn(4, 64), randn(7, 32))


def test_lookups(fused, randn, device):
    indices = torch.tensor([[3, 0, 9], [9, 9, 1]], device=device)
    fused(lambda i, table: F.layer_norm(F.embedding(i, table) * 8.0, (64,)), indices, randn(10, 64))
    strided = indices.flatten().repeat(16)[:32:2]
    fused(lambda i, x: x.index_select(1, i) + 1, strided, randn(4, 64))
    fused(lambda i, x: x.index_select(1, i[0].int()) + 1, indices, randn(4, 64), launches=2)


@pytest.mark.parametrize("bad", [10, -1])
@pytest.mark.parametrize("used", [slice(None), slice(1)], ids=["whole", "in part"])
def test_a_bad_index_gets_eagers_error(bad, used, randn, device):
    if device.type != "cpu":
        pytest.skip("a device's assertion ends its context")
    fast, table = pf.fuse(lambda i, table: F.embedding(i, table)[used] * 2), randn(10, 64)
    for _ in range(2):
        fast(torch.tensor([3, 4]), table)
    assert pf.explain(fast, torch.tensor([3, 4]), table).kernel
    with pytest.raises(IndexError, match="index out of range"):
        fast(torch.tensor([3, bad]), table)


def test_writes_into_an_input(fused, randn):
    def function(cache, x):
        cache[:, 2:4] = F.silu(x) * 2
        x.mul_(3).add_(1)
        return x + 1

    fused(function, randn(2, 6, 64), randn(2, 2, 64))


def test_a_write_over_what_is_read_elsewhere_comes_later(fused, randn):
    def function(x):
        x[1:] = x[:-1] * 2 + 1
        return x

    fused(function, randn(9, 64), launches=2)


def test_inputs_that_overlap_a_written_one(randn):
    def function(x, y):
        x.mul_(2)
        return x + y

    fast, x = pf.fuse(function), randn(2, 4, 64)
    for _ in range(3):
        fast(x[0].clone(), x[1].clone())
    ours, eagers = x.clone(), x.clone()
    assert_identical(fast(ours[0], ours[0][:]), function(eagers[0], eagers[0][:]))
    assert_identical(ours, eagers)


def test_an_operand_that_overlaps_the_result_gets_eagers_error(randn):
    fast = pf.fuse(lambda x, n: x[n:].add_(x[: len(x) - n]) * 2)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="single memory location"):
            fast(randn(9, 64), 1)


def test_under_autocast(fused, randn, device):
    def function(x, weight):
        return F.layer_norm(F.linear(x, weight) * 2, (64,)).exp() + x

    with torch.autocast(device.type, torch.bfloat16):
        fused(function, randn(4, 64).float(), randn(64, 64).float())
