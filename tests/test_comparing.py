"""``pf.compare``."""

import collections
import copy
import dataclasses
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import portable_fusions as pf
from portable_fusions import comparing
from tests.support.checks import assert_identical

pytestmark = pytest.mark.usefixtures("unprobed")


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    extras: dict


class Stateful(nn.Module):
    """It changes its buffer and its argument, and draws."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(32, 32)
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x, *, model=2, generator=None):
        self.total.add_(x[0])
        y = F.silu(self.up(x.mul_(model))) * self.total + torch.randn_like(x)
        drawn = torch.rand(2, generator=generator)
        return Output(y, {"array": drawn.numpy(), "name": "y"})


@pytest.fixture
def model(device, dtype):
    return Stateful().to(device, dtype)


def test_it_leaves_all_as_it_found_it(model, randn):
    x, generator = randn(20, 32), torch.Generator().manual_seed(1)
    before = x.clone(), torch.get_rng_state(), generator.get_state(), model.total.clone()
    found = pf.compare(model, x, model=3, generator=generator)
    assert (found.identical, found.repeatable, found.finite) == (True, True, True)
    assert found.report.to_dict()["fused"] > 0
    assert found.speedup == found.eager_ms / found.patched_ms
    assert str(found).startswith("Identical. ")
    after = x, torch.get_rng_state(), generator.get_state(), model.total
    for pair in zip(after, before, strict=True):
        assert_identical(*pair)
    assert pf.report(model).to_dict()["status"] == "not_patched"


def test_a_patched_model_stays_patched_and_an_input_may_have_a_history(model, randn):
    assert pf.compare(pf.patch(model), model.up(randn(20, 32))).identical
    assert pf.report(model).to_dict()["status"] == "not_called"


@pytest.mark.parametrize("part", ["hidden", "array"])
def test_a_difference_at_any_depth_is_found(part, model, randn, monkeypatch):
    def spoil(module, args, output):
        (output.hidden if part == "hidden" else output.extras["array"])[0] *= -1

    def patch(twin):
        twin.register_forward_hook(spoil)
        return pf.patch(twin)

    monkeypatch.setattr(comparing, "patch", patch)
    found = pf.compare(model, randn(20, 32))
    assert (found.identical, found.repeatable) == (False, True)


def test_it_says_when_eager_itself_varies(model, randn):
    draws = np.random.default_rng(0)
    model.register_forward_hook(lambda *call: draws.random(1))
    assert "eager's own vary" in str(pf.compare(model, randn(20, 32)))


def test_the_same_code_gets_no_ratio(model, randn):
    with pf.mode("off"):
        found = pf.compare(model, randn(20, 32))
    assert (found.identical, found.speedup) == (True, None)
    assert "x eager" not in str(found).partition("\n")[0]


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match="Module or a pipeline"):
        pf.compare(torch.sin, torch.ones(1))


class Wrapping(nn.Module):
    def __init__(self, wrap=lambda module, y, x: y):
        super().__init__()
        self.up, self.wrap = nn.Linear(32, 32), wrap

    def forward(self, x):
        return self.wrap(self, F.silu(self.up(x)) * x, x)


def on_the_fifth_call(module, y, x):
    module.calls = getattr(module, "calls", 0) + 1
    return y + module.up.bias.data.mul_(2) if module.calls == 5 else y


WRITERS = {
    "in place": lambda: Wrapping(lambda module, y, x: y + module.up.bias.mul_(2)),
    "later, through data": lambda: Wrapping(on_the_fifth_call),
    "by a move": lambda: Wrapping(lambda module, y, x: module.half().float() and y),
    "by an op": lambda: Wrapping(
        lambda m, y, x: y + F.embedding(x[0, :1].long() * 0, m.up.weight, max_norm=0.1)
    ),
    "with a history": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(32, 32)), Wrapping()),
}


@pytest.mark.filterwarnings("ignore:portable_fusions")
@pytest.mark.parametrize("name", WRITERS)
def test_a_model_that_writes_to_its_parameters_keeps_them(name):
    model = WRITERS[name]()
    with torch.set_grad_enabled(name == "with a history"):
        model(torch.randn(4, 32))
    before = copy.deepcopy(model.state_dict())
    model.apply(lambda module: vars(module).pop("calls", None))
    found = pf.compare(model, torch.randn(4, 32))
    assert (found.identical, found.repeatable) == (True, True)
    for key, value in model.state_dict().items():
        assert_identical(value, before[key])


def test_a_lazy_parameter_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(32), Wrapping())
    assert pf.compare(model, torch.randn(4, 32)).identical
    assert model[0].has_uninitialized_params()


@dataclasses.dataclass(slots=True)
class Slotted:
    y: torch.Tensor


RESULTS = {
    "slots": lambda y, x: Slotted(y),
    "deque": lambda y, x: collections.deque([y]),
    "generator": lambda y, x: (y for _ in range(2)),
    "an argument": lambda y, x: x.copy_(y) is None,
    "conjugate": lambda y, x: torch.fft.fft(y).conj(),
    "nested": lambda y, x: torch.nested.as_nested_tensor([y, y[:3]]),
    "quantized": lambda y, x: torch.quantize_per_tensor(y, 1e-5, 0, torch.qint32),
    "sparse": lambda y, x: y.to_sparse(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RESULTS)
def test_any_result_is_compared(name):
    for noise, expected in (lambda: 0, True), (random.Random(0).random, False):
        model = Wrapping(lambda module, y, x, noise=noise: RESULTS[name](y + noise(), x))
        with pf.mode("off"):
            assert pf.compare(model, torch.randn(4, 32)).identical is expected


def test_a_nan_in_an_array_is_seen():
    model = Wrapping(lambda module, y, x: (y * torch.nan).numpy())
    with pf.mode("off"):
        assert not pf.compare(model, torch.randn(4, 32)).finite


def test_what_cannot_be_copied_or_compared_is_refused():
    model, x = Wrapping(lambda module, y, x: object()), torch.randn(4, 32)
    with pytest.raises(ValueError, match="nothing to compare"):
        pf.compare(model, x)
    model.forward = lambda x, stock=model.forward: stock(x)
    with pytest.raises(ValueError, match="would still run the original"):
        pf.compare(model, x)
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="deepcopy fails: cannot pickle"):
        pf.compare(model, x)
