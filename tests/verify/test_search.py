"""Eager's order is found on the device, with eager as a black box."""

import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from portable_fusions import device as devices
from portable_fusions.cli import common
from portable_fusions.compiler import kernel
from portable_fusions.compiler.reductions import BY_NAME, Sought
from portable_fusions.kernels import orders
from portable_fusions.spec import Unsupported
from portable_fusions.verify import gate, search
from tests.support import fusing, simulation
from tests.support.checks import thorough
from tests.support.eager import arithmetic as do
from tests.support.eager.cuda import Backwards, Cuda
from tests.support.eager.rocm import Rocm
from tests.support.eager.xpu import Xpu
from tests.support.passes import needs_fused_rms_norm

FUNCTIONS = {
    "sum": lambda x: x.sum(-1) * 2,
    "mean": lambda x: x.float().pow(2).mean(-1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=-1) * 2,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]) * 2,
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]) * 2,
    "group_norm": lambda x: F.group_norm(x[None], len(x)) * 2,
}
NAMES = [
    pytest.param(name, marks=needs_fused_rms_norm) if "rms" in name else name for name in FUNCTIONS
]


@pytest.fixture(autouse=True)
def knowing_nothing(change_registry, checks):
    change_registry(layer_norms=(), rms_norms=(), sums=(), group_norms=())


@pytest.fixture
def eager_is(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("needs a model of eager")
    return functools.partial(monkeypatch.setattr, simulation.gpu, "model")


def assert_in_a_kernel(name, x):
    assert any(name in each for each in fusing.launches(FUNCTIONS[name], (x,)))
    assert search.found(devices.of(x.device))


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_registry_loses_no_reduction(name, randn):
    assert_in_a_kernel(name, randn(6, 1160))


@pytest.mark.thorough
@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("name", NAMES)
def test_another_vendors_registry_loses_none(name, randn, use_registry):
    use_registry("xpu")
    assert_in_a_kernel(name, randn(6, 1160))


@pytest.mark.parametrize("name", ["mean", *thorough("layer_norm", "group_norm")])
def test_a_registry_takes_what_was_found_as_it_is_printed(
    name, randn, change_registry, checks, monkeypatch
):
    x = randn(6, 1160)
    assert_in_a_kernel(name, x)
    seen = [eval(each, vars(orders)) for each in common.orders_found(devices.of(x.device))]
    change_registry(layer_norms=(), sums=(), group_norms=(), seen=(*seen,))
    monkeypatch.setattr(gate, "_verdicts", {})
    monkeypatch.delattr(search, "_first")
    assert_in_a_kernel(name, x)


@dataclasses.dataclass(frozen=True)
class Drawn:
    """Any block that a vendor might have, as with sub-groups of 8 or 16."""

    threads: int
    lanes: int
    vector: int = 4
    paired: int = 1
    reciprocal: object = np.reciprocal
    fuses: bool = True
    swaps: bool = False
    version: tuple = (2, 14)

    def _add_product(self, a, b, total):
        return do.fma(a, b, total) if self.fuses else total + a * b

    def reduce(self, rows, vector, how):
        totals = do.accumulated(rows, self.threads, min(vector, self.vector), how)
        waves = do.halves(totals.reshape(len(rows), -1, self.lanes), until=self.paired)
        return do.halves(do.neighbours(waves))[:, 0]

    def mean_of_squares(self, rows):
        totals = do.squares(rows, self.threads, self._add_product)
        return do.lanes_then_waves(totals, self.lanes) / np.float32(rows.shape[1])

    def mean_and_variance(self, rows):
        state = do.welford(rows, self.threads, self.reciprocal, self._add_product)
        merge = functools.partial(do.merge, reciprocal=self.reciprocal)
        mean, m2, _ = do.lanes_then_waves(
            state, self.lanes, merge, functools.partial(merge, swapped=self.swaps)
        )
        return mean, m2 / np.float32(rows.shape[1])

    def group_moments(self, rows):
        return do.lanes_then_waves(do.group_threads(rows, self.threads), self.lanes, do.combine)


def drawn(seed):
    draw = random.Random(seed)
    lanes = draw.choice([8, 16, 32, 64])
    threads = draw.choice([n for n in (32, 64, 128, 256, 512, 1024) if lanes <= n])
    reciprocal = draw.choice([np.reciprocal, simulation.hardware_reciprocal])
    paired = draw.choice([1, 4, lanes])
    return Drawn(
        threads, lanes, draw.choice([4, 8]), paired, reciprocal, *draw.choices([True, False], k=2)
    )


VENDORS = [
    *(Cuda((2, minor)) for minor in (9, 10, 14)),
    *(Rocm(64, version=(2, minor), compute_units=60) for minor in (9, 10, 11)),
    Rocm(64, simulation.hardware_reciprocal, fused_squares=False),
    Rocm(32),
    Xpu(simulation.hardware_reciprocal, hardware_threads=32),
    Xpu(version=(2, 12), max_work_group=256),
]


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("model", VENDORS, ids=lambda model: type(model).__name__)
def test_each_vendors_order(model, name, eager_is, randn):
    eager_is(model)
    assert_in_a_kernel(name, randn(6, 1160))


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(64, 128), (7, 3072)], ids=str)
@pytest.mark.parametrize("lanes", [8, 16])
def test_intels_order_in_smaller_sub_groups(lanes, shape, name, eager_is, randn):
    eager_is(Xpu(lanes=lanes))
    assert_in_a_kernel(name, randn(*shape))


@pytest.mark.parametrize("seed", [*range(4), *thorough(*range(4, 200))])
def test_a_drawn_order(seed, eager_is, randn):
    eager_is(drawn(seed))
    name = [*FUNCTIONS][seed % 6]
    if name == "rms_norm" and not hasattr(torch.ops.aten, "_fused_rms_norm"):
        pytest.skip("needs a fused RMSNorm")
    assert_in_a_kernel(name, randn(4, random.Random(seed).choice([136, 1160, 3072])))


def test_an_order_that_changes_between_two_powers_of_two_is_found_for_each_count(eager_is, device):
    eager_is(Xpu(hardware_threads=8 * 11))
    sought = Sought("native_layer_norm", BY_NAME["native_layer_norm"][0], torch.float32, 2048)
    found = [search.order(devices.of(device), sought, rows, ()) for rows in (11, 12, 20)]
    assert [(each.threads, each.rows) for each in found] == [
        (512, range(11, 12)),
        (128, range(12, 13)),
        (128, range(16, 32)),
    ]


def test_a_norms_root_need_not_be_that_of_torch_rsqrt(randn, monkeypatch):
    monkeypatch.setattr(torch, "rsqrt", lambda x: x.double().rsqrt().float())
    sought = Sought("native_layer_norm", BY_NAME["native_layer_norm"][0], torch.bfloat16, 1160)
    assert search.order(devices.of(randn(1).device), sought, 4, ()).norm


def test_a_right_order_that_is_compiled_wrongly_is_a_fault(randn, change_registry, monkeypatch):
    def spoilt(name, signature, lines, stock=kernel.source):
        wrong = tuple(each.replace("rsqrt(", "1.0001 * rsqrt(") for each in lines)
        return stock(name, signature, lines if name == "of_each" else wrong)

    change_registry()
    monkeypatch.setattr(kernel, "source", spoilt)
    with pytest.warns(RuntimeWarning, match="layer_norm.* is retired"):
        made = fusing.warm_call(FUNCTIONS["layer_norm"], (randn(4, 256),))
    assert [name for name, _ in made] == ["mul"]


def test_an_order_outside_the_space_ends_in_two_passes(eager_is, randn, checks, device):
    eager_is(Backwards())
    for _ in range(2):
        made = fusing.warm_call(FUNCTIONS["layer_norm"], (randn(4, 1160),))
        assert [name for name, _ in made] == ["mul"]
    assert checks.count("layer_norm in bfloat16") == 1
    sought = Sought("native_layer_norm", BY_NAME["native_layer_norm"][0], torch.bfloat16, 1160)
    with pytest.raises(Unsupported, match="lacks eager's bits"):
        search.order(devices.of(device), sought, 4, ())
