"""GroupNorm in eager's order, joined to what follows it."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions import backends
from portable_fusions import device as devices
from portable_fusions.compiler import kernel
from portable_fusions.kernels import launcher
from portable_fusions.kernels.tuning import Tuning
from tests.support import fusing, simulation
from tests.support.checks import assert_identical
from tests.support.eager.cuda import Cuda
from tests.support.eager.rocm import Rocm
from tests.support.eager.xpu import Xpu

STATISTICS = ["group_norm_merge", "group_norm_threads"]
thorough = pytest.mark.thorough


def activated(groups):
    return lambda x, weight=None, bias=None: F.silu(F.group_norm(x, groups, weight, bias, 1e-6))


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 8, 32, 40), 4, torch.bfloat16),
        ((3, 6, 7, 5), 3, torch.bfloat16),
        pytest.param((1, 70, 3, 5, 7), 1, torch.float16, marks=thorough),
        pytest.param((2, 4, 2001), 4, torch.float32, marks=thorough),
        pytest.param((1, 64, 250, 186), 32, torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_it_joins_the_activation_after_it(shape, groups, dtype, randn):
    args = randn(*shape) * 3 + 1, randn(shape[1]), randn(shape[1])
    assert fusing.launches(activated(groups), args) == ["addcmul_silu", *STATISTICS]


@thorough
@pytest.mark.parametrize("positions", [1, 90])
@pytest.mark.parametrize(
    "given", [(), ("weight",), ("bias",), ("weight", "bias")], ids=lambda names: "+".join(names)
)
def test_with_or_without_weights(given, positions, randn):
    def function(x, *weights):
        return F.group_norm(x, 2, **dict(zip(given, weights, strict=True))) * 2

    made = fusing.launches(function, (randn(3, 24, positions), *(randn(24) for _ in given)))
    assert len(made) == 3
    assert set(STATISTICS) < set(made)


@pytest.mark.usefixtures("unprobed")
def test_its_producer_is_written_once_and_a_slice_is_copied(randn):
    def function(x, y, weight):
        return F.group_norm(x * 2 + y, 2, weight), F.group_norm(x[..., 1:], 2, weight)

    made = fusing.launches(function, (randn(2, 8, 40), randn(8, 1), randn(8)))
    assert made.count("mul_add") == 1
    assert made.count("group_norm_threads") == 2


@pytest.mark.usefixtures("unprobed")
@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize("scale", [1.0, 2.0**-110, 2.0**-146, 1e38, math.inf])
def test_a_quick_division_gives_way_where_it_would_round_otherwise(scale, randn):
    fast, x = pf.fuse(activated(2)), randn(1, 4, 2500)
    fast(x)
    x[:, :2] *= scale
    assert_identical(fast(x), activated(2)(x))
    assert "group_norm_threads" in pf.explain(fast, x).kernel


@pytest.mark.usefixtures("unprobed")
def test_a_new_size_compiles_nothing(randn):
    fast, weights = pf.fuse(activated(2)), (randn(8), randn(8))
    for shape in (1, 8, 16, 16), (2, 8, 32, 24):
        fast(randn(*shape), *weights)
    binaries = len(launcher._binaries)
    for shape in (3, 8, 40, 24), (2, 8, 8, 104):
        made = fusing.check(fast, activated(2), (randn(*shape), *weights))
        assert len(made) == 3
        assert all(name for name, _ in made)
    assert len(launcher._binaries) == binaries


@pytest.mark.parametrize(
    ("vendor", "traits", "model", "shape"),
    [
        pytest.param("cuda", {}, Cuda((2, 11)), (1, 4, 700), marks=thorough),
        pytest.param("cuda", {}, Cuda((2, 14)), (1, 4, 700), marks=thorough),
        pytest.param("rocm", {}, Rocm(64), (1, 4, 700), marks=thorough),
        pytest.param("rocm", {}, Rocm(64), (1, 4, 70), marks=thorough),
        pytest.param("rocm", {"architecture": "gfx1100"}, Rocm(32), (1, 4, 700), marks=thorough),
        pytest.param("xpu", {}, Xpu(), (2, 4, 100), marks=thorough),
        pytest.param("xpu", {}, Xpu(), (1, 2, 701), marks=thorough),
        pytest.param("xpu", {}, Xpu(max_work_group=512), (1, 4, 700), marks=thorough),
    ],
)
def test_each_vendors_order(vendor, traits, model, shape, randn, use_registry, checks, monkeypatch):
    if randn(1).device.type != "cpu":
        pytest.skip("needs a model of eager")
    monkeypatch.setattr(simulation.gpu, "model", model)
    use_registry(vendor, **traits)
    args = randn(*shape), randn(shape[1]), randn(shape[1])
    assert fusing.launches(activated(2), args) == ["addcmul_silu", *STATISTICS]


def assert_left_to_eager(randn, positions=800):
    with pytest.warns(RuntimeWarning, match="group_norm is retired"):
        made = fusing.warm_call(activated(2), (randn(1, 4, positions), randn(4), randn(4)))
    assert [name for name, _ in made] == ["silu"]


@pytest.mark.usefixtures("cuda_order", "unsearched")
@pytest.mark.parametrize("dtype", [torch.float16], ids=str)  # bf16 statistics hide a contraction
@pytest.mark.parametrize(
    "changes",
    [
        {"blocks": ((511, 32), (math.inf, 256))},
        pytest.param({"lanes": 64}, marks=thorough),
        pytest.param({"pairs": True}, marks=thorough),
        pytest.param({"rounds_statistics": None}, marks=thorough),
        pytest.param({"fuses_shift": True}, marks=thorough),
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_another_order_is_rejected_and_the_rest_fused(changes, randn, change_registry, checks):
    order = backends.for_device(devices.of(randn(1).device)).group_norms[0]
    changes = {k: not order.rounds_statistics if v is None else v for k, v in changes.items()}
    change_registry(group_norms=(dataclasses.replace(order, **changes),))
    assert_left_to_eager(randn)


FAULTS = {
    "a rough quotient": ("tl.fma(tl.fma(rough, negated, delta), inverse, rough)", "rough"),
    "no true division": ("tl.min(is_sure.to(tl.int32)) == 0", "tl.min(is_sure.to(tl.int32)) < 0"),
    "a rounded square": ("tl.fma(delta, value - mean, m2)\n", "m2 + delta * (value - mean)\n"),
    "a rounded share": ("tl.fma(delta, share, a[0])", "a[0] + delta * share"),
    "another product": ("delta * delta * a[2], share", "delta * delta, a[2] * share"),
    "an empty thread": ("tl.where(is_inside, grown, m2)", "grown"),
}


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def plant(fault):
        from portable_fusions.kernels import groups

        with open(groups.__file__) as file:
            source = file.read()
        assert FAULTS[fault][0] in source
        name = f"planted_{[*FAULTS].index(fault)}"
        (tmp_path / f"{name}.py").write_text(source.replace(*FAULTS[fault]))
        monkeypatch.syspath_prepend(tmp_path)
        stock = kernel.source
        monkeypatch.setattr(
            kernel, "source", lambda *parts: stock(*parts).replace(groups.__name__, name)
        )

    return plant


@thorough
@pytest.mark.parametrize(
    ("fault", "positions"), [*((each, 1700) for each in FAULTS), ("no true division", 20)]
)
def test_a_planted_fault_is_rejected(
    fault, positions, randn, checks, change_registry, plant, request
):
    """A quotient cannot tie before a thread's sixth step. A short group's probe needs one."""
    if positions < 1700:
        request.getfixturevalue("unsearched")
    plant(fault)
    orders = backends.for_device(devices.of(randn(1).device)).group_norms
    change_registry(group_norms=orders[:1])
    assert_left_to_eager(randn, positions)


@thorough
def test_a_wrong_merge_is_rejected_after_long_runs(device, randn, checks, change_registry, plant):
    """Each thread's own variance then swamps what a merge adds."""
    registry = backends.for_device(devices.of(device))
    long_runs = dataclasses.replace(registry.tuning, ahead=Tuning.ahead)
    change_registry(group_norms=registry.group_norms[:1], tuning=long_runs)
    plant("another product")
    assert_left_to_eager(randn, 1700)


@thorough
def test_an_order_that_eager_takes_only_when_large_is_noticed(randn, checks, monkeypatch):
    if randn(1).device.type != "cpu":
        pytest.skip("needs a model of eager")
    stock = Cuda.group_moments
    monkeypatch.setattr(
        Cuda, "group_moments", lambda m, x: stock(m, x[:, ::-1] if x.shape[1] > 8000 else x)
    )
    assert fusing.launches(activated(2), (randn(1, 4, 800),))[:2] == STATISTICS
    with pytest.warns(RuntimeWarning, match="group_norm is retired"):
        made = fusing.warm_call(activated(2), (randn(1, 4, 4500),))
    assert [name for name, _ in made] == ["silu"]


@thorough
def test_an_eps_that_eager_does_not_round_is_noticed(randn, checks, monkeypatch):
    if randn(1).device.type != "cpu":
        pytest.skip("needs a model of eager")
    monkeypatch.setattr(simulation.gpu, "eps_dtype", torch.float32)
    assert_left_to_eager(randn)


@pytest.mark.gpu
@thorough
def test_past_two_billion_elements(randn, device):
    if torch.get_device_module(device).mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    args = randn(1, 128, 64, 4128).repeat(1, 1, 64, 1), randn(128), randn(128)
    fast = pf.fuse(activated(32))
    assert args[0].numel() > 2**31
    assert "group_norm_threads" in pf.explain(fast, *args).kernel
    assert torch.equal(fast(*args).view(torch.int16), activated(32)(*args).view(torch.int16))
