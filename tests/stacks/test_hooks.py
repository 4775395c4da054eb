"""Offloading, layerwise casting and step caches, with accelerate's and diffusers' own hooks."""

import copy
import functools

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from torch.nn.utils import prune

import portable_fusions as pf
from tests.support.checks import counts, thorough
from tests.support.passes import needs_fused_rms_norm
from tests.support.stacks import Denoiser


def offload_whole(model, device):
    accelerate.cpu_offload_with_hook(model, device)


def offload_blocks(model, device, **options):
    apply_group_offloading(model, device, num_blocks_per_group=1, **options)


def offload_blocks_on_a_stream(model, device):
    if device.type == "cpu":
        pytest.skip("needs a GPU")
    offload_blocks(model, device, use_stream=True)


def hook_blocks_as_a_device_map_does(model, device):
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        accelerate.hooks.add_hook_to_module(block, accelerate.hooks.AlignDevicesHook(device))


def offload_leaves(model, device):
    apply_group_offloading(model, device, offload_type="leaf_level")


def offload_sequentially(model, device):
    accelerate.cpu_offload(model, device)


def cast_layerwise(model, device):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)


@pytest.mark.parametrize(
    "change",
    [offload_whole, offload_blocks, offload_blocks_on_a_stream, hook_blocks_as_a_device_map_does],
)
def test_blocks_stay_whole(change, flux, order):
    order(flux, functools.partial(change, device=flux.device))
    for _ in range(2):
        flux.check_all_fused()
    pf.unpatch(flux.model)
    fused = pf.report().to_dict()["fused"]
    flux.check()
    assert pf.report().to_dict()["fused"] == fused
    assert pf.report(flux.model).to_dict()["blocks"] == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (offload_leaves, "group_offloading"),
        (offload_sequentially, "accelerate"),
        (cast_layerwise, "layerwise_casting"),
    ],
)
def test_the_code_between_hooked_layers_is_fused(change, cause, flux, order):
    order(flux, functools.partial(change, device=flux.device))
    fused = flux.check_fused_around(cause)
    assert fused["silu_mul"] == 3
    assert sum(count for name, count in fused.items() if "layer_norm" in name) >= 4


@pytest.mark.parametrize("name", ["wan-tiny", *thorough("qwen-image-tiny")])
def test_other_families_under_leaf_level_offloading(name, device, unprobed):
    pair = Denoiser(device, name)
    pair.change(functools.partial(offload_leaves, device=device))
    pair.patch()
    assert pair.check_fused_around("group_offloading").total() >= 6


@pytest.mark.parametrize("change", [offload_blocks, offload_leaves, offload_sequentially])
def test_a_language_model_stays_fused(change, llama, order):
    order(llama, functools.partial(change, device=llama.device))
    llama.check_all_fused()


def test_a_device_map_with_a_layer_on_disk(llama, device, tmp_path):
    llama.eager.save_pretrained(tmp_path / "model")
    rest = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    llama.model, llama.eager = (
        type(llama.eager).from_pretrained(
            tmp_path / "model",
            dtype=torch.bfloat16,
            device_map={**dict.fromkeys(rest, str(device)), "model.layers.0": "disk"},
            offload_folder=tmp_path / name,
        )
        for name in ("patched", "eager")
    )
    llama.patch()
    llama.check_all_fused()


def denoise(pair):
    """Steps so close together that a cache skips some."""
    times = [1 - step / 64 for step in range(4)]
    return torch.no_grad()(lambda model: torch.cat([pair.run(model, time) for time in times]))


BLOCK_CACHES = {
    "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=1.0),
    "magnitude": lambda: diffusers.MagCacheConfig(
        num_inference_steps=4, mag_ratios=torch.ones(4), retention_ratio=0.25
    ),
}
ATTENTION_CACHES = {
    "taylor": lambda: diffusers.TaylorSeerCacheConfig(disable_cache_before_step=1),
    "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, current_timestep_callback=lambda: 500
    ),
}


@pytest.mark.parametrize("cache", BLOCK_CACHES)
@needs_fused_rms_norm
def test_a_cache_of_blocks_leaves_them_fused(cache, device, unprobed, order):
    pair = Denoiser(device, "flux1-tiny")
    order(pair, lambda model: model.enable_cache(BLOCK_CACHES[cache]()))
    for _ in range(2):  # the first time, a block that runs once is only checked
        pair.change(lambda model: model._reset_stateful_cache())
        pair.check(denoise(pair))
    assert pair.reasons == []
    assert 0 < pair.fused["rms_norm_neg_mul_add"] < 4 * 3


@pytest.mark.parametrize("cache", ATTENTION_CACHES)
@pytest.mark.thorough
@needs_fused_rms_norm
def test_a_cache_of_attention_leaves_that_fused_and_can_be_taken_off(cache, flux):
    flux.patch()
    flux.change(lambda model: model.enable_cache(ATTENTION_CACHES[cache]()))
    flux.check(denoise(flux))
    assert flux.fused.keys() >= {"rms_norm_neg_mul_add", "silu_mul", "cat", "mul_add_layer_norm"}

    counted = counts(flux.model)
    flux.change(lambda model: model.disable_cache())
    flux.check_all_fused()
    assert counts(flux.model) > counted


def test_an_unknown_wrapper_costs_only_its_own_module(flux):
    attention = flux.model.single_transformer_blocks[0].attn
    attention.forward = functools.partial(attention.forward)
    flux.patch()
    fused = flux.check_fused_around("a forward of its own")
    assert (fused["silu_mul"], fused["mul_add"]) == (2 + 1, 1 + 1)


def test_a_pruned_norm_gets_its_pruned_weight(flux, order):
    def norm(model):
        return model.transformer_blocks[0].attn.norm_q

    order(flux, lambda model: prune.l1_unstructured(norm(model), "weight", 0.5))
    assert flux.check_fused_around("RMSNorm has a hook")["silu_mul"] == 3
    flux.change(lambda model: prune.remove(norm(model), "weight"))
    flux.check_all_fused()


class Counting(ModelHook):
    calls = 0

    def pre_forward(self, module, *args, **kwargs):
        self.calls += 1
        return args, kwargs


@needs_fused_rms_norm
def test_every_hook_fires_once(flux):
    flux.patch()
    flux.check_all_fused()
    block, fired = flux.model.transformer_blocks[0], []
    hooked = [
        block,
        block.attn,
        block.ff.act_fn,
        block.ff.linear_in,
        block.ff_context.act_fn.gate_fn,
    ]
    hooks = [Counting() for _ in hooked]
    for module, hook in zip(hooked, hooks, strict=True):
        module.register_forward_hook(lambda module, *_: fired.append(module))
        HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, "counting")
    flux.check(), flux.check()
    assert sorted(map(id, fired)) == sorted(map(id, hooked * 2))
    assert [hook.calls for hook in hooks] == [2] * len(hooks)
    assert flux.fused["rms_norm_neg_mul_add"] == 2 + 1  # each has both queries and keys
    assert flux.fused["silu_mul"] >= 1


@pytest.mark.thorough
def test_a_copy_and_unpatch_take_the_parts_along(flux):
    before = [set(vars(module)) for module in flux.model.modules()]
    flux.patch()
    hook = flux.model.transformer_blocks[0].norm2.register_forward_hook(lambda *_: None)
    flux.check(), flux.check()
    original, fused = flux.model, flux.fused
    flux.model = copy.deepcopy(original)
    flux.check(), flux.check()
    assert flux.fused == fused
    hook.remove()
    assert [set(vars(module)) for module in pf.unpatch(original).modules()] == before
