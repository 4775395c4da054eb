"""``pf.compare``."""

import dataclasses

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
