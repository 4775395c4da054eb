"""peft's LoRA, through its whole life."""

import pytest
import torch
from diffusers.utils import recurse_remove_peft_layers
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

import portable_fusions as pf
from tests.support.checks import assert_identical, thorough


def add(name="default", **options):
    config = LoraConfig(r=4, target_modules=r".*(attn|mlp)\.\w*(to_[qkv]|proj)", **options)

    def change(model):
        inject_adapter_in_model(config, model, name).eval()
        for key, weight in model.named_parameters():
            if f"lora_B.{name}" in key:
                torch.nn.init.normal_(weight)

    return change


def on_layers(method, *args):
    def change(model):
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                getattr(layer, method)(*args)

    return change


def check_adapted(pair):
    """In a traced block, an adapter's own scaling and sum add kernels to the usual ones."""
    output = pair.check_all_fused()
    assert any(name.startswith("mul_add") for name in pair.fused)
    return output


def test_added_disabled_and_merged(either, order):
    with torch.no_grad():
        bare = either.run(either.eager)
    order(either, add())
    adapted = check_adapted(either)
    assert not torch.equal(adapted, bare)

    either.change(on_layers("enable_adapters", False))
    assert_identical(either.check_all_fused(), bare)
    either.change(on_layers("enable_adapters", True))
    assert_identical(check_adapted(either), adapted)
    either.change(on_layers("merge"))
    assert not torch.equal(either.check_all_fused(), bare)


@pytest.mark.thorough
def test_an_adapter_added_after_the_first_call_and_then_switched(either):
    either.patch()
    outputs = [either.check_all_fused()]
    for change in (add(), add("other"), on_layers("set_adapter", ["default", "other"])):
        either.change(change)
        outputs.append(check_adapted(either))
    assert not torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[2], outputs[3])


@pytest.mark.thorough
def test_fused_and_unloaded_by_diffusers(flux):
    flux.patch()
    bare = flux.check_all_fused()
    flux.change(add())
    check_adapted(flux)
    for change in (lambda model: model.fuse_lora(), lambda model: model.unload_lora()):
        flux.change(change)
        assert not torch.equal(flux.check_all_fused(), bare)


@pytest.mark.thorough
def test_any_number_of_scales_takes_few_traces(flux, traces):
    flux.change(add())
    flux.patch()
    outputs = set()
    for step in range(5):
        flux.work.conditions["joint_attention_kwargs"] = {"scale": 0.3 + step / 8}
        outputs.add(check_adapted(flux).float().sum().item())
    assert len(outputs) == 5
    assert len(traces) <= 4 + 4  # of the blocks, and of the modules around them


def test_dora_in_a_language_model(llama):
    llama.change(add(use_dora=True))
    llama.patch()
    llama.check_all_fused()


@pytest.mark.thorough
def test_dora_is_fused_and_can_be_unloaded(flux):
    flux.change(add(use_dora=True))
    flux.patch()
    for _ in range(3):
        flux.check()
    assert flux.fused.total() > flux.all_sites
    flux.change(recurse_remove_peft_layers)
    flux.check_all_fused()


def load(name, rank):
    def change(model):
        target = "single_transformer_blocks.0.attn.to_out"
        rows, columns = model.get_submodule(target).weight.shape
        shapes = {"A": (rank, columns), "B": (rows, rank)}
        weights = {f"{target}.lora_{k}.weight": torch.randn(v) / 4 for k, v in shapes.items()}
        model.load_lora_adapter(weights, prefix=None, adapter_name=name)

    return change


@pytest.mark.parametrize("requests", [3, *thorough(40)])
def test_requests_that_each_bring_an_adapter_share_a_few_traces(requests, flux):
    flux.patch()
    outputs = [flux.check_all_fused()]
    before = pf.report(flux.model).to_dict()["traces"]["count"]
    for number in range(requests):
        flux.change(load(f"style_{number}", rank=(4, 128, 16, 6, 64, 32, 8)[number % 7]))
        outputs.append(check_adapted(flux))
        flux.change(lambda model: model.unload_lora())
    assert pf.report(flux.model).to_dict()["traces"]["count"] - before <= 4
    assert not torch.equal(outputs[0], outputs[-1])
