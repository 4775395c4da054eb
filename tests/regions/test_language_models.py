"""``patch`` on transformers' language models, at a tiny size."""

import copy
import gc
import io
import types
import weakref

import accelerate
import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workloads import generation, loading
from tests.support.checks import assert_identical, thorough

PRODUCTS = {  # those that a decoding step makes in one launch
    "llama-tiny": {"linear_qkv", "linear_swiglu"},
    "mistral-tiny": {"linear_qkv", "linear_swiglu"},
    "qwen2-tiny": {"linear_swiglu"},
    "qwen3-tiny": {"linear_qkv", "linear_swiglu"},
    "gemma2-tiny": {"linear_qkv", "linear_geglu"},
    "gemma3-tiny": {"linear_qkv", "linear_geglu"},
    "phi3-tiny": {"packed_linear_swiglu"},
}
QUICK = "llama-tiny", "gemma3-tiny", "phi3-tiny"


@pytest.fixture
def build(device, unprobed, dtype):
    return lambda name="llama-tiny", blocks=None: loading.build_language_model(
        name, devices.of(device), dtype, 0, blocks
    )


def logits(model, batch=1, length=3, count=3):
    prompt = generation.prompts(model, batch, length, seed=0)
    return torch.stack(generation.generate(model, prompt, count, devices.of(model.device)).logits)


def fused_calls(model):
    counts = {}
    for call in pf.report(model).to_dict()["calls"]:
        if call["kernel"]:
            counts[call["op"]] = counts.get(call["op"], 0) + call["count"]
    return counts


def reasons(model):
    return " ".join(c["reason"] for c in pf.report(model).to_dict()["calls"] if not c["kernel"])


@pytest.mark.parametrize("batch", [*thorough(1), 3])
@pytest.mark.parametrize("name", [*QUICK, *thorough(*sorted(PRODUCTS.keys() - QUICK))])
def test_generation_is_identical_and_fused(name, batch, build):
    model = build(name)
    expected = logits(model, batch, 17)
    with pf.mode("auto", strict=True):
        assert_identical(logits(pf.patch(model), batch, 17), expected)
    too_few = {"linear_qkv"} if batch == 1 else set()  # results, to show how the BLAS sums
    assert {op for op in fused_calls(model) if "linear" in op} == PRODUCTS[name] - too_few
    assert pf.report(model).to_dict()["share"] > 0.7
    assert not reasons(model)


def test_one_trace_serves_all_layers(build):
    def traces(layers):
        model = pf.patch(build(blocks=layers))
        logits(model)
        return pf.report(model).to_dict()["traces"]["count"]

    assert traces(8) == traces(3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes(build, dtype):
    model = build(blocks=1)
    expected = logits(model)
    with pf.mode("auto", strict=True):
        assert_identical(logits(pf.patch(model)), expected)
    assert ("linear_swiglu" in fused_calls(model)) == (dtype == torch.float16)


def test_autocast(build, device):
    model = build(blocks=1)
    with torch.autocast(device.type, torch.float16):
        expected = logits(model)
        assert_identical(logits(pf.patch(model)), expected)
    assert "silu_mul" in fused_calls(model)


def test_only_the_instance_changes_and_unpatch_restores_it(build):
    model, other = build(blocks=1), build(blocks=1)
    before = [set(vars(module)) for module in model.modules()]
    names = dict(type(model.model.layers[0].mlp).forward.__globals__)
    logits(pf.patch(pf.patch(model)))
    assert names == type(model.model.layers[0].mlp).forward.__globals__
    total = pf.report().to_dict()["fused"]
    logits(other)
    logits(pf.unpatch(model))
    assert pf.report().to_dict()["fused"] == total
    assert [set(vars(module)) for module in model.model.modules()] == before[1:-1]


def test_a_copy_uses_its_own_weights_and_a_pickle_is_unpatched(build):
    model = pf.patch(build(blocks=1))
    original = logits(model)
    twin, file = copy.deepcopy(model), io.BytesIO()
    for weight in twin.parameters():
        weight.data *= 2
    torch.save(twin, file)
    assert b"portable_fusions" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_identical(logits(twin), logits(loaded))
    assert fused_calls(twin) == fused_calls(model) != {}
    assert_identical(logits(model), original)


@pytest.mark.usefixtures("unlogged")
def test_a_model_that_its_own_hook_refers_to_is_freed(build):
    model = pf.patch(build(blocks=1))
    mlp = model.model.layers[0].mlp
    mlp.down_proj.register_forward_hook(lambda *args, owner=model: None)
    logits(model)
    alive = weakref.ref(mlp)
    del model, mlp
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("patch_first", [True, False])
def test_it_fuses_and_is_copied_under_offloading(patch_first, build, device):
    model, tokens = build(blocks=1), torch.arange(3, device=device)[None]
    expected = model(tokens).logits
    pf.patch(accelerate.cpu_offload(pf.patch(model) if patch_first else model, device))
    assert_identical(model(tokens).logits, expected)
    assert_identical(copy.deepcopy(model)(tokens).logits, expected)
    assert_identical(pf.unpatch(copy.deepcopy(model))(tokens).logits, expected)
    assert_identical(model(tokens).logits, expected)
    assert {"pow_mean_add_rsqrt_mul", "mul_neg_add"} <= fused_calls(model).keys()


class Adapted(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + x[..., :1]


def adapt(mlp):
    mlp.up_proj.__class__ = Adapted


def add_bias(mlp):
    mlp.gate_proj.bias = torch.nn.Parameter(mlp.gate_proj.weight[:, 0].clone())


def add_hook(mlp):
    mlp.gate_proj.register_forward_hook(lambda module, args, output: output * 2)


def replace_forward(mlp):
    mlp.up_proj.forward = lambda x: torch.nn.Linear.forward(mlp.up_proj, x) * 2


@pytest.mark.parametrize("change", [add_bias, add_hook, *thorough(adapt, replace_forward)])
def test_a_projection_that_is_no_longer_plain_is_called(change, build):
    model, reference = pf.patch(build(blocks=1)), build(blocks=1)
    logits(model)
    before = fused_calls(model)["linear_swiglu"]
    for each in (model, reference):
        change(each.model.layers[0].mlp)
    assert_identical(logits(model), logits(reference))
    assert fused_calls(model)["linear_swiglu"] == before


def other_eps(layer, monkeypatch):
    layer.input_layernorm.variance_epsilon = 0.5


def other_activation(layer, monkeypatch):
    layer.mlp.act_fn = torch.nn.Tanh()


def hooked_activation(layer, monkeypatch):
    layer.mlp.act_fn.register_forward_hook(lambda module, args, output: output * 2)


def other_class_forward(layer, monkeypatch):
    monkeypatch.setattr(type(layer.input_layernorm), "forward", lambda self, x: x * self.weight)


def set_global(layer, monkeypatch, name, value):
    monkeypatch.setattr(f"{type(layer).__module__}.{name}", value)


def other_helper(layer, monkeypatch):
    set_global(layer, monkeypatch, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))


def other_inner_helper(layer, monkeypatch):
    set_global(layer, monkeypatch, "rotate_half", lambda x: x.flip(-1))


@pytest.mark.parametrize(
    "change",
    [
        *(other_eps, hooked_activation, other_inner_helper),
        *thorough(other_activation, other_class_forward, other_helper),
    ],
)
def test_a_change_after_the_first_call_is_followed(change, build, monkeypatch):
    model, reference = pf.patch(build(blocks=1)), build(blocks=1)
    before = logits(model)
    for each in (model, reference):
        change(each.model.layers[0], monkeypatch)
    assert_identical(logits(model), logits(reference))
    assert not torch.equal(logits(reference), before)
    assert not reasons(model)


def test_a_rotary_kernel_from_the_hub_is_still_called(build):
    model, reference = pf.patch(build(blocks=1)), build(blocks=1)
    if not hasattr(model.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("needs the kernels package")
    for each in (model, reference):
        [wrapper] = each.model.layers[0].self_attn._kernel_funcs.values()
        wrapper.forward = types.MethodType(lambda self, q, k, cos, sin: (q, k), wrapper)
    assert_identical(logits(model), logits(reference))
    assert "mul_neg_add" not in fused_calls(model)


@pytest.mark.parametrize("checkpointing", [None, "plain", "reentrant"])
def test_training_gets_eagers_gradients(checkpointing, build):
    model, reference = pf.patch(build(blocks=1)), build(blocks=1)
    for each in (model, reference):
        if checkpointing:
            each.train().gradient_checkpointing_enable({"use_reentrant": checkpointing != "plain"})
        tokens = generation.prompts(each, 1, 4, seed=0)["input_ids"]
        each.requires_grad_()(tokens, labels=tokens).loss.backward()
    for ours, eagers in zip(model.parameters(), reference.parameters(), strict=True):
        assert_identical(ours.grad, eagers.grad)
    assert "gradients are needed" in reasons(model)


def test_off_is_unfused(build):
    model = pf.patch(build(blocks=1))
    with pf.mode("off"):
        logits(model)
    assert (fused_calls(model), set(reasons(model).split())) == ({}, {"the", "mode", "is", "off"})


def test_under_torch_compile_it_is_the_original(build):
    model = build(blocks=1)
    model.config.use_cache = False  # torch 2.8 cannot trace the making of a cache
    tokens = generation.prompts(model, 1, 4, seed=0)["input_ids"]
    with torch.no_grad():
        expected = torch.compile(model, backend="eager", fullgraph=True)(tokens).logits
        compiled = torch.compile(pf.patch(model), backend="eager", fullgraph=True)
        assert_identical(compiled(tokens).logits, expected)


def test_a_pipelines_text_encoder_is_patched(build, device, dtype):
    from diffusers import Flux2KleinPipeline

    encoder = build("qwen3-tiny")
    transformer = loading.build("flux2-tiny", devices.of(device), dtype, 0)
    pipeline = Flux2KleinPipeline(None, None, encoder, None, transformer)
    prompt = generation.prompts(encoder, 2, 9, seed=0)
    expected = encoder(**prompt, output_hidden_states=True).hidden_states
    pf.patch(pipeline)
    actual = encoder(**prompt, output_hidden_states=True).hidden_states
    assert_identical(torch.stack(actual), torch.stack(expected))
    statuses = {c["name"]: c["status"] for c in pf.report(pipeline).to_dict()["components"]}
    assert statuses == {"text_encoder": "fused", "transformer": "not_called"}
    assert pf.unpatch(pipeline) is pipeline
    assert not any("forward" in vars(m) for m in (*encoder.modules(), *transformer.modules()))
