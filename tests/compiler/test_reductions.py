"""Reductions over any axis: one kernel with their producers, in eager's order."""

import dataclasses
import functools

import pytest
import torch

import portable_fusions as pf
from portable_fusions.compiler import arranging
from portable_fusions.kernels import launcher
from portable_fusions.kernels.orders import SumOrder, Tree
from tests.support import fusing, planted
from tests.support.checks import DTYPES, assert_identical, calls, thorough
from tests.support.eager import ops
from tests.support.eager.rocm import Rocm

pytestmark = pytest.mark.usefixtures("cuda_order")

BF16, FP16, FP32 = DTYPES


@pytest.fixture
def dtype():
    return FP32  # a wrong order shows at once


@pytest.fixture(params=["few results", "many results"])
def results(request, monkeypatch):
    monkeypatch.setattr(arranging, "MANY_RESULTS", 1 if "many" in request.param else 2**18)


LAYOUTS = {
    "one thread": (lambda make: make(3, 7, 40), 1),
    "four rows together": (lambda make: make(2, 70, 128), 1),
    "two rows together": (lambda make: make(2, 130, 66), 1),
    "single rows": (lambda make: make(260, 33), 0),
    "few rows": (lambda make: make(300, 16), 0),
    "an odd start": (lambda make: make(64, 132)[:, 1:129], 0),
    "two axes": (lambda make: make(2, 8, 9, 64), (1, 2)),
    "a contiguous axis in the middle": (lambda make: make(3, 20, 128).mT, 1),
    "a stepped axis": (lambda make: make(5, 80)[:, ::2], 1),
    "a slow last axis": (lambda make: make(3, 40, 20).mT, 2),
    "an axis between the others": (lambda make: make(6, 36, 5).permute(2, 1, 0), 1),
}


@pytest.mark.usefixtures("unprobed", "results")
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_way_that_eager_divides_a_sum(name, fused, randn):
    make, axes = LAYOUTS[name]
    fused(lambda x: x.sum(axes) * 2, make(randn))


@pytest.mark.usefixtures("results")
@pytest.mark.parametrize("reduce", [torch.mean, torch.amax, torch.linalg.vector_norm])
@pytest.mark.parametrize("dtype", [BF16, *thorough(FP16, FP32)], ids=str)
def test_the_probes_pass_each_reduction(reduce, fused, randn):
    def function(x, weights):
        return reduce(x * weights, dim=1) + 1

    fused(function, randn(2, 66, 64), randn(2, 66, 1))


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.amax, torch.linalg.vector_norm])
def test_a_reduction_of_one_element(reduce, fused, device):
    x = torch.tensor([-0.0, 0.0, -1e30, 1e-30, torch.nan, 0.3], device=device)
    fused(lambda x: reduce(-x, dim=1) * 3, x[:, None])


@pytest.mark.parametrize("reduce", [torch.sum, torch.amax])
def test_a_reduction_of_one_integer(reduce, fused, device):
    fused(lambda x: reduce(x, dim=1) * 100, torch.arange(-4, 4, device=device).char()[:, None])


PRODUCTS = [
    lambda a, b: (a[:, None] * b[None]).sum(-1),
    lambda a, b: (a[:, None] * b[None]).sum(2).exp() * a[:, :1],
    lambda a, b: (a[..., None] * b[:, :, None, :8].float()).sum(0),
    lambda a, b: (a[..., None] * b[..., None]).sum(-1) - a,
    lambda a, b: (a - a.mean(0)).square().mean(0),
    lambda a, b: (a.sum(1) + b.amax(1), a.sum(1)),
]


@pytest.mark.usefixtures("unprobed", "results")
@pytest.mark.parametrize("function", PRODUCTS, ids=range(len(PRODUCTS)))
def test_a_producer_is_never_written_out(function, fused, randn):
    fused(function, randn(9, 2, 128), randn(9, 2, 128))


def test_the_probes_pass_a_broadcast_product(fused, randn, monkeypatch):
    monkeypatch.setattr(arranging, "MANY_RESULTS", 1)
    source = fused(lambda a, b: (a[:, None] * b).sum(-1), randn(9, 12), randn(10, 12)).source
    assert "COLUMNS" in source


@pytest.mark.usefixtures("unprobed")
def test_a_result_that_is_spread_again_is_computed_once(fused, randn):
    fused(lambda x: x - (x * 2).mean(0), randn(9, 64), launches=2)


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize(
    ("shape", "axes", "advice"),
    [((1024, 128), 0, "sum fewer at once"), ((4, 5, 8), (0, 2), "reduce one at a time")],
)
def test_what_stays_eagers(shape, axes, advice, fused, randn):
    fused(lambda x: (x * 2 + 1).sum(axes).exp() - 1, randn(*shape), launches=2, leaves_out=advice)


@pytest.mark.usefixtures("unprobed")
def test_lengths_share_a_few_kernels(randn, monkeypatch):
    monkeypatch.setattr(launcher, "_binaries", {})
    fast = pf.fuse(lambda x: (x * x).sum(0))
    with calls() as made:
        for length in (lengths := range(3, 100, 5)):
            x = randn(length, 128)
            assert_identical(fast(x), (x * x).sum(0))
    assert sum(kernel is not None for kernel, _ in made) >= len(lengths) - 2
    assert len(launcher._binaries) <= 4


@pytest.mark.parametrize("name", ["four rows together", "a stepped axis"])
def test_amds_order(name, fused, randn, device, use_registry, monkeypatch):
    if device.type != "cpu":
        pytest.skip("needs the simulated GPU")
    monkeypatch.setattr(ops.gpu, "model", Rocm(64))
    use_registry("rocm")
    make, axes = LAYOUTS[name]
    fused(lambda x: x.sum(axes) * 2, make(randn))


@pytest.mark.usefixtures("unprobed")
def test_intel_keeps_eagers_reduction(fused, randn, use_registry):
    use_registry("xpu")
    fused(lambda x: (x * 2).sum(0) + 1, randn(4, 64), launches=2, leaves_out="make the reduced")


@pytest.mark.usefixtures("unprobed")
def test_a_row_that_would_spill_is_stored_in_a_loop(
    fused, randn, change_registry, default_registry
):
    change_registry(tuning=dataclasses.replace(default_registry.tuning, most_values=4))
    given = randn(2, 1160), randn(1160)
    decision = fused(lambda x, weight: x * x.pow(2).mean(-1, keepdim=True) * weight, *given)
    assert decision.source.count("for step in") == 2


def weighted(x, weights):
    return (x * weights).sum(1) * 2


def assert_caught(match, x):
    """All ones, so that no live call could show the fault."""
    fast, args = pf.fuse(weighted), (x, x[..., :1].clone())
    with pytest.warns(RuntimeWarning, match=f"differs from eager in .* probe {match}"):
        results = [fast(*args) for _ in range(2)]
    assert_identical(results[-1], weighted(*args))


@pytest.mark.usefixtures("checks", "results")
@pytest.mark.parametrize("dtype", [BF16], ids=str)
@pytest.mark.parametrize("wrong", [Tree(1, 1), Tree(4, 4, 4), Tree(8, 8)], ids=str)
def test_the_probes_catch_another_order(wrong, randn, monkeypatch):
    honest = SumOrder.tree_across
    monkeypatch.setattr(SumOrder, "tree_across", lambda *given: (wrong, honest(*given)[1]))
    assert_caught("statistics", torch.ones_like(randn(2, 64, 64)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sums_0 + sums_1 + sums_2 + sums_3", "sums_0 + sums_1 + (sums_2 + sums_3)"),
        ("sums_0 + mul_0", "tl.fma(x_0, x_1, sums_0)"),
    ],
    ids=["accumulators in pairs", "a contraction"],
)
def test_the_probes_catch_a_wrong_step(old, new, randn, checks):
    x = torch.ones_like(randn(2, 8, 64))
    explain = functools.partial(pf.explain, pf.fuse(weighted), x, x[..., :1].clone())
    [kernel] = planted.kernels_of(explain)
    [(number, line)] = [each for each in enumerate(kernel.lines) if old in each[1]]
    with planted.planting(kernel, number, line.replace(old, new)):
        assert_caught("statistics", x)


@pytest.mark.usefixtures("unprobed", "cuda_order")
def test_a_norm_over_channels_stores_no_wider_copy(randn):
    def function(x, weight):
        return torch.nn.functional.normalize(x.float(), dim=1).to(x.dtype) * weight

    made = fusing.launches(function, (randn(1, 24, 8, 16), randn(24, 1, 1)))
    assert made == ["clamp_min_div_mul", "norm"]
