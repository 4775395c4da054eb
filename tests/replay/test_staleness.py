"""Whatever changes, a step is captured anew or runs uncaptured."""

import copy
import functools
import inspect
from collections import OrderedDict

import pytest
import torch
import transformers
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama import modeling_llama

import portable_fusions as pf
from portable_fusions.capture.watching import Watch
from portable_fusions.compat import namespaces
from tests.support.checks import thorough
from tests.support.twins import CACHE, CAPTURED, REPLAYED

ANEW = {CAPTURED: 1, REPLAYED: 1}


def projection(model):
    return model.model.layers[0].self_attn.o_proj


def move(model):
    for weight in model.parameters():
        old, weight.data = weight.data, weight.data.clone()
        old.zero_()


def replace(model):
    projection(model).weight = torch.nn.Parameter(projection(model).weight * 2)


def transpose(model):
    weight = projection(model).weight
    weight.data = weight.data.as_strided(weight.shape, (1, len(weight)))


def set_eps(model):
    model.model.layers[0].input_layernorm.variance_epsilon = 0.5


def set_attention(model):
    model.set_attn_implementation("eager")


@pytest.mark.parametrize("change", [move, *thorough(replace, transpose, set_eps, set_attention)])
def test_a_change_to_the_layers_is_captured_anew(change, warm):
    warm.change(change)
    assert warm.check(steps=2) == ANEW


@pytest.mark.parametrize("has_versions", [True, *thorough(False)])
def test_a_write_counts_only_if_it_changes_something(has_versions, build, monkeypatch):
    if not has_versions:
        monkeypatch.setattr(namespaces, "version_of", namespaces._version_by_contents)
    twins = build()
    assert twins.check(steps=1) == {CAPTURED: 1}
    twins.change(lambda model: model.train().eval())
    assert twins.check(steps=1) == {REPLAYED: 1}
    twins.change(set_eps)
    assert twins.check(steps=1) == {CAPTURED: 1}


def test_an_equal_number_in_place_of_a_watched_one_hides_no_later_change(monkeypatch):
    """Without dict versions it goes by addresses, and a third number may get the second's."""
    monkeypatch.setattr(namespaces, "version_of", namespaces._version_by_contents)
    monkeypatch.setattr(namespaces, "writes", object)
    module, watch = torch.nn.Dropout(0.25), Watch()
    watch.contents([module])
    module.p *= 1.0
    assert watch.holds()
    module.p *= 1.5
    module.p *= 1.5
    assert not watch.holds()


def test_a_setting_for_the_prompt_alone_costs_no_capture(warm):
    """As when ``generate`` gives the experts another implementation while it decodes."""

    def choose(module, args):
        module.config.kernels = "for one token" if args[0].shape[1] == 1 else "for a prompt"

    warm.change(lambda model: model.model.register_forward_pre_hook(choose))
    warm.check(steps=2)
    assert warm.check(steps=2) == {REPLAYED: 2}


def test_an_empty_dict_that_is_filled_in_one_go_is_noticed(warm):
    warm.change(lambda model: projection(model)._buffers.update({"added": None}))
    assert warm.check(steps=2) == ANEW


def test_a_hook_in_a_table_that_was_replaced_by_an_equal_one_runs(warm):
    warm.change(lambda model: setattr(projection(model), "_forward_hooks", OrderedDict()))
    assert warm.check(steps=1) == {REPLAYED: 1}
    warm.change(lambda model: projection(model).register_forward_hook(lambda *io: -io[2]))
    warm.check_uncaptured("has a hook", steps=1)


@pytest.mark.thorough
def test_a_layer_swapped_into_a_list_that_was_rebuilt_runs(warm):
    def rebuild(model):
        del model.model.layers[1:]  # which removes nothing

    def swap(model):
        model.model.layers[0] = copy.deepcopy(model.model.layers[0])
        projection(model).weight.data.neg_()

    warm.change(rebuild)
    assert warm.check(steps=1) == {REPLAYED: 1}
    warm.change(swap)
    assert warm.check(steps=2) == ANEW


@pytest.mark.thorough
def test_weights_that_are_written_in_place_are_simply_read(warm):
    warm.change(lambda model: projection(model).weight.data.mul_(2))
    assert warm.check(steps=1) == {REPLAYED: 1}


@pytest.mark.thorough
def test_a_change_between_two_steps_holds_at_once(warm):
    def decode(model):
        def grow(module, args):
            model.model.layers[0].self_attn.scaling *= 2

        with model.model.register_forward_pre_hook(grow):
            return warm.decode(model)

    assert warm.check(decode) == {CAPTURED: 1, "its layers have just changed": 2}


@pytest.mark.thorough
def test_an_adapter_is_added_switched_scaled_and_disabled(warm):
    def add(model):
        for name in ("first", "second"):
            config = LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
            inject_adapter_in_model(config, model, name).eval()

    def on_layers(method, *args):
        return lambda model: [
            getattr(each, method)(*args) for each in model.modules() if isinstance(each, LoraLayer)
        ]

    switches = ("set_adapter", "first"), ("scale_layer", 3), ("enable_adapters", False)
    for change in (add, *(on_layers(*switch) for switch in switches)):
        warm.change(change)
        assert warm.check(steps=2) == ANEW


def test_a_hook_runs_on_every_step_until_it_is_removed(warm):
    handles = []
    warm.change(lambda m: handles.append(projection(m).register_forward_hook(lambda *io: -io[2])))
    warm.check_uncaptured("has a hook", steps=1)
    for handle in handles:
        handle.remove()
    assert warm.check(steps=2) == ANEW


@pytest.mark.thorough
def test_a_global_hook_runs(warm):
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *call: None):
        warm.check_uncaptured("global module hook", steps=1)


@pytest.mark.thorough
def test_a_replaced_helper_is_called(warm, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg)
    assert warm.check(steps=2) == ANEW


@pytest.mark.thorough
def test_a_replaced_function_of_torch_is_called(warm, monkeypatch):
    stock = torch.nn.functional.linear

    def halved(x, weight, bias=None):
        return stock(x / 2 if id(weight) in outputs else x, weight, bias)

    outputs = {id(projection(model).weight) for model in (warm.model, warm.eager)}
    monkeypatch.setattr(torch.nn.functional, "linear", halved)
    warm.check_uncaptured("linear has been replaced", steps=2)


def test_modes_and_autocast(warm):
    with pf.mode("off"):
        warm.check_uncaptured("the mode is off", steps=1)
    with torch.autocast(warm.device.type, dtype=torch.bfloat16):
        warm.check_uncaptured("autocast", steps=1)
    with torch.inference_mode():
        assert warm.check(steps=2) == ANEW
    assert warm.check(steps=1) == {REPLAYED: 1}


@pytest.mark.thorough
def test_approximate_mode_and_training_mode(warm):
    with pf.mode("approximate"):
        assert warm.check(steps=2) == ANEW
    warm.change(torch.nn.Module.train)
    warm.check_uncaptured("training mode", steps=1)


@pytest.mark.thorough
def test_hidden_states_are_real_and_asking_once_does_not_end_replay(warm):
    warm.check_uncaptured("hidden states", steps=1, output_hidden_states=True)
    assert warm.check(steps=2) == ANEW


@pytest.mark.thorough
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_experts_are_replayed_only_without_a_loop_over_the_chosen_ones(experts, build):
    twins = build()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, experts_implementation=experts
    )
    twins.eager = transformers.MixtralForCausalLM(config).to(twins.device, torch.bfloat16).eval()
    twins.model = transformers.MixtralForCausalLM(config).to(twins.device, torch.bfloat16).eval()
    twins.model.load_state_dict(twins.eager.state_dict())
    pf.patch(twins.model, graphs=True)
    ways = twins.check(steps=3)
    assert sum(ways.values()) == 3
    assert experts != "eager" or REPLAYED not in ways


@pytest.mark.usefixtures("trusted")
def test_a_failed_capture_leaves_the_device_usable(warm, monkeypatch):
    stock = modeling_llama.LlamaDecoderLayer.forward

    @functools.wraps(stock)
    def branching(self, hidden, **options):
        return stock(self, hidden if hidden.sum().item() > 0 else -hidden, **options)

    with monkeypatch.context() as patched:
        patched.setattr(modeling_llama.LlamaDecoderLayer, "forward", branching)
        warm.check_uncaptured("depends on the data", steps=2)
    assert torch.rand(8, device=warm.device).sum() > 0
    assert warm.check(steps=2) == ANEW


@pytest.mark.thorough
def test_a_cache_or_an_attention_that_could_keep_a_buffer_gets_none(warm, monkeypatch):
    class Keeping(transformers.DynamicCache):
        pass

    with monkeypatch.context() as patched:
        patched.setattr(modeling_llama, "DynamicCache", Keeping)
        warm.check_uncaptured("Keeping is not torch's", steps=1)
    warm.check(steps=1)
    cache = Keeping(config=warm.model.config)
    with torch.no_grad():
        for _ in range(2):
            warm.model(
                torch.ones(1, 1, dtype=torch.long, device=warm.device), past_key_values=cache
            )
    assert "not a DynamicCache" in str(pf.report(warm.model))
    registry = inspect.getmodule(warm.model).ALL_ATTENTION_FUNCTIONS
    wrapper = functools.wraps(sdpa_attention_forward)(
        lambda *a, **k: sdpa_attention_forward(*a, **k)
    )
    monkeypatch.setitem(registry._local_mapping, "sdpa", wrapper)
    warm.check(steps=1)
    warm.check_uncaptured("might keep a buffer", steps=1)


@pytest.mark.thorough
def test_a_loop_that_stops_early_runs_uncaptured(build):
    twins = build(blocks=2)
    twins.change(lambda model: setattr(model.config, "num_hidden_layers", 1))
    twins.check_uncaptured("its loop does more", steps=2)


def test_a_loop_that_draws_random_numbers_draws_them_once(build, monkeypatch, trusted):
    twins = build(blocks=2)

    def forward(self, input_ids, use_cache=None, **given):
        cache, *_ = *given.values(), transformers.DynamicCache()
        hidden = self.embed_tokens(input_ids)
        tables = self.rotary_emb(hidden, torch.ones_like(input_ids))
        for each in self.layers:
            scale = torch.rand([]).item()
            hidden = each(hidden, **{CACHE: cache}, position_embeddings=tables) * scale
        return BaseModelOutputWithPast(hidden, cache)

    def run(model):
        torch.manual_seed(0)
        return twins.decode(model, steps=2)

    monkeypatch.setattr(type(twins.model.model), "forward", forward)
    twins.check_uncaptured("may draw", run=run)


@pytest.mark.usefixtures("trusted")
def test_a_step_that_starts_over_changes_the_cache_once(build, monkeypatch):
    stock = modeling_llama.LlamaModel.forward

    @functools.wraps(stock)
    def counting(self, *args, **kwargs):
        for cache in [each for each in kwargs.values() if hasattr(each, "layers")]:
            cache.count = getattr(cache, "count", 0) + 1
            vars(cache).setdefault("notes", []).append(cache.count)
            kwargs["position_ids"] = torch.full_like(args[0], 2 + sum(cache.notes))
        return stock(self, *args, **kwargs)

    def decode(model):
        with torch.no_grad():
            tokens = torch.ones(1, 2, dtype=torch.long, device=twins.device)
            made = model.model(tokens, use_cache=True)
            [(name, cache)] = [each for each in made.items() if hasattr(each[1], "layers")]
            cache.notes = [1]
            result = model.model(tokens[:, :1], **{name: cache}).last_hidden_state
        return [result, torch.tensor(cache.notes)]

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", counting)
    twins = build(blocks=2)
    twins.change(lambda model: setattr(model.config, "num_hidden_layers", 1))
    twins.check_uncaptured("its loop does more", run=decode)


@pytest.mark.usefixtures("trusted")
def test_layers_that_are_run_a_second_time_run_as_usual(build, monkeypatch):
    stock = modeling_llama.LlamaModel.forward

    @functools.wraps(stock)
    def twice(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", twice)
    assert build().check(steps=2) == {CAPTURED: 1, REPLAYED: 1}
