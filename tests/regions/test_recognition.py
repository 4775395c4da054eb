"""A module is patched for what it computes, and a look-alike with other arithmetic is not."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers

import portable_fusions as pf
from tests.support.checks import assert_identical


def unit(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + eps)


def llama(self, x):
    return self.gain * unit(x.float()).type_as(x)


def catching(self, x):
    try:
        is_long = bool(x.shape[0] > 1000)
    except TypeError:
        is_long = False
    return x if is_long else llama(self, x)


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return llama(self, x)


def norm(compute):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.linspace(0.5, 2, 64))

        forward = compute

    return Scale()


def mlp(compute):
    class Expert(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w2, self.w3 = (torch.nn.Linear(64, 64, bias=False) for _ in range(3))

        forward = compute

    return Expert()


@pytest.mark.parametrize(
    ("kind", "compute", "op"),
    [
        (norm, llama, "llama_rms_norm"),
        (
            norm,
            lambda m, x: (unit(x.float()) * (m.gain.float() + 1.0)).type_as(x),
            "gemma_rms_norm",
        ),
        (mlp, lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x)), "linear_swiglu"),
        (mlp, lambda m, x: m.w1(m.w2(x) * F.gelu(m.w3(x), approximate="tanh")), "linear_geglu"),
    ],
)
def test_names_do_not_matter(kind, compute, op, randn):
    x = randn(2, 64)
    module = kind(compute).to(x).requires_grad_(False)
    expected = module(x)
    assert_identical(pf.patch(module)(x), expected)
    [call] = pf.report(module).to_dict()["calls"]
    assert call["op"] == op
    assert call["kernel"].startswith("pow_mean" if kind is norm else op)


@pytest.mark.parametrize(
    ("kind", "compute"),
    [
        (norm, lambda m, x: (m.gain * unit(x.float())).to(x.dtype)),
        (norm, lambda m, x: m.gain * unit(x)),
        (norm, lambda m, x: llama(m, x).clamp(max=1e30)),
        (norm, lambda m, x: llama(m, x) if x.shape[-1] != 4096 else x),
        (norm, lambda m, x: llama(m, x) if x.dtype != torch.float16 else x),
        (norm, lambda m, x: llama(m, x) if x.dtype is not torch.float16 else x),
        (norm, lambda m, x: x if isinstance(x, torch.Tensor) else llama(m, x)),
        (norm, lambda m, x: x if x.is_cuda else llama(m, x)),
        (norm, lambda m, x: llama(m, x) if torch.rand(()) < 2 else x),
        (norm, lambda m, x: (llama(m, x), x.mul_(2))[0]),
        (norm, lambda m, x: x if torch.is_autocast_enabled("cpu") else llama(m, x)),
        (norm, lambda m, x: llama(m, x) if random.random() < 2 else x),
        (norm, catching),
        (norm, counting),
        (mlp, lambda m, x: m.w2(F.gelu(m.w1(x)) * m.w3(x))),
        (mlp, lambda m, x: m.w2(F.silu(m.w1(x).clamp(max=1e30)) * m.w3(x))),
        (mlp, lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(x)) + x),
        (mlp, lambda m, x: m.w2(F.silu(m.w1(x * 2)) * m.w3(x))),
        (mlp, lambda m, x: m.w2(F.silu(m.w1(x)) * m.w3(m.w3(x)))),
        (mlp, lambda m, x: m.w2(F.silu(m.w1(x)) * F.linear(x, m.w3.weight))),
    ],
)
def test_a_look_alike_is_left_alone(kind, compute):
    module = kind(compute)
    state, pythons, attributes = torch.get_rng_state(), random.getstate(), set(vars(module))
    with pytest.warns(RuntimeWarning, match="nothing to patch"):
        pf.patch(module)
    assert set(vars(module)) == attributes
    assert torch.equal(torch.get_rng_state(), state)
    assert random.getstate() == pythons


def test_projections_are_called_in_the_modules_order(randn):
    x, order = randn(2, 64), []
    module = mlp(lambda m, x: m.w1(m.w2(x) * F.silu(m.w3(x)))).to(x).requires_grad_(False)
    for name, child in module.named_children():
        child.register_forward_hook(lambda *args, name=name: order.append(name))
    expected = module(x)
    assert_identical(pf.patch(module)(x), expected)
    assert (order, pf.report(module).to_dict()["fused"]) == (["w2", "w3", "w1"] * 2, 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_neighbours_and_fx_tracing(randn):
    x = randn(2, 64)
    script = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 has none
    model = torch.nn.Sequential(norm(llama), script(torch.nn.SiLU())).to(x)
    expected = model(x)
    with torch.no_grad():
        assert_identical(pf.patch(model)(x), expected)
    assert pf.report(model).to_dict()["fused"] == 1
    assert_identical(torch.fx.symbolic_trace(model[:1])(x), model[0](x))


def test_a_flag_is_followed(randn):
    x = randn(2, 64)
    module = norm(lambda m, x: x if m.training else llama(m, x)).to(x).requires_grad_(False)
    pf.patch(module.eval())
    for is_training in (False, True, False):
        assert (module.train(is_training)(x) is x) == is_training
    assert [pf.report(module).to_dict()[key] for key in ("fused", "eager")] == [2, 1]


def test_the_report_names_what_was_left_in_a_transformers_model():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    # OLMo 2 has Llama's MLP, but applies a norm's weight in fp32 and casts after rotating.
    model = transformers.Olmo2Model(transformers.Olmo2Config(num_hidden_layers=1, **sizes))
    blocks = pf.report(pf.patch(model)).to_dict()["blocks"]
    left = {block["block"] for block in blocks if "no op computes" in str(block["notes"])}
    assert left == {"Olmo2RMSNorm", "Olmo2Attention"}
    assert "1 x Olmo2MLP: 1 swiglu" in str(pf.report(model))
    assert pf.report(pf.unpatch(model)).to_dict()["blocks"] == []


class Packed(torch.nn.Module):
    def __init__(self, arithmetic):
        super().__init__()
        self.arithmetic = arithmetic

    def forward(self, x):
        return self.arithmetic(*x.chunk(2, -1))


def test_a_packed_activation_is_known_by_its_arithmetic(randn):
    silu, x = torch.nn.functional.silu, randn(3, 64)
    model = torch.nn.Sequential(
        Packed(lambda gate, up: up * torch.nn.functional.silu(gate)),
        Packed(lambda gate, up: torch.nn.functional.silu(up) * gate),
        Packed(lambda gate, up: silu(gate.float()).to(up.dtype) * up),
    )
    expected = model(x)
    with pf.mode("auto", strict=True):
        assert_identical(pf.patch(model)(x), expected)
    assert [(c["op"], c["count"]) for c in pf.report(model).to_dict()["calls"]] == [
        ("packed_swiglu", 1)
    ]
    with pytest.raises(RuntimeError, match="must match the size"):
        model(x[:, :5])
