"""Decoders that keep more than keys and values: recurrent states, and an encoder's."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutputWithPast

import portable_fusions as pf
from portable_fusions.replay import budget, epochs
from portable_fusions.replay.gaps import Gaps
from tests.support.checks import thorough
from tests.support.twins import CACHE, CAPTURED, REPLAYED

pytestmark = pytest.mark.skipif(
    not hasattr(cache_utils, "LinearAttentionLayer"), reason="needs a cache with recurrent layers"
)

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
SIZES = {"hidden_size": 32, "vocab_size": 64, "num_hidden_layers": 2}
CONFIGS = {
    "qwen3_5_text": SIZES
    | HEADS
    | {"head_dim": 16, "intermediate_size": 32}
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_num_key_heads": 2}
    | {"linear_value_head_dim": 16, "linear_num_value_heads": 2},
    "mamba": SIZES | {"state_size": 4},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 64},
    "bart": {"d_model": 32, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 2}
    | {"encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    | {"decoder_attention_heads": 2, "decoder_ffn_dim": 32, "forced_eos_token_id": None},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "vocab_size": 64}
    | {"num_layers": 3, "decoder_start_token_id": 0},
}
HYBRID = "qwen3_5_text"


@pytest.fixture
def of(build, device):
    def of(name, **options):
        def make():
            config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
            kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
            torch.manual_seed(0)
            model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
            return model.to(device, torch.bfloat16).eval()

        twins = build()
        twins.model, twins.eager = pf.patch(make(), graphs=True, **options), make()
        return twins

    return of


def states_of(cache):
    kept = (x for layer in cache.layers for x in vars(layer).values() if type(x) is dict)
    return [each for found in kept for each in found.values() if torch.is_tensor(each)]


def decoding(twins, change=lambda cache: None, steps=2, batch=1):
    """A loop that gives each step's result and the states. ``change`` follows the prompt."""

    @torch.no_grad()
    def run(model):
        tokens = torch.arange(batch * (2 + steps), device=twins.device).view(batch, -1)
        made = [model.model(tokens[:, :2], use_cache=True)]
        [(name, cache)] = [each for each in made[0].items() if hasattr(each[1], "layers")]
        change(cache)
        made += [model.model(token, **{name: cache}) for token in tokens[:, 2:].split(1, dim=1)]
        return [*(each.last_hidden_state for each in made), *states_of(cache)]

    return run


@pytest.fixture
def hybrid(of):
    twins = of(HYBRID)
    assert twins.check(decoding(twins, steps=1)) == {CAPTURED: 1}
    return twins


@pytest.mark.parametrize("name", ["bart", *thorough(HYBRID, "mamba", "gpt2")])
def test_one_capture_serves_later_requests(name, of):
    twins = of(name)
    assert twins.check(twins.generate)[CAPTURED] == 1
    later = twins.check(twins.generate, length=6, seed=1)
    assert (later[REPLAYED], later.get(CAPTURED)) == (3, None)


def test_layers_that_hand_on_the_first_ones_bias_are_replayed_after_it(of):
    twins = of("t5")
    assert twins.check(twins.generate, count=5)[CAPTURED] == 1
    assert twins.check(twins.generate, length=6, seed=1) == {"its cache is empty": 1, REPLAYED: 3}


@pytest.mark.thorough
@pytest.mark.parametrize("keeps", [None, "table", "hidden"])
def test_a_loop_over_tuples_is_replayed_unless_it_keeps_them(keeps, build, monkeypatch, trusted):
    twins = build(blocks=2)
    twins.change(
        lambda m: m.model.layers.append(
            type(m.model.layers[0])(m.config, 2).to(m.device, m.dtype).eval()
        )
    )
    decoder, layer = type(twins.model.model), type(twins.model.model.layers[0])

    def with_table(self, hidden, table, stock=layer.forward, **options):
        return stock(self, hidden, **options), table, None

    def forward(self, input_ids, use_cache=None, **given):
        cache, *_ = *given.values(), transformers.DynamicCache()
        hidden, table, kept = self.embed_tokens(input_ids), input_ids, []
        tables = self.rotary_emb(hidden, torch.ones_like(input_ids))
        for each in self.layers:
            hidden, table, _ = each(hidden, table, **{CACHE: cache}, position_embeddings=tables)
            kept += {"table": [table], "hidden": [hidden]}.get(keeps, [])
        return BaseModelOutputWithPast(hidden, cache, (table, *kept))

    monkeypatch.setattr(layer, "forward", with_table)
    monkeypatch.setattr(decoder, "forward", forward)
    assert (REPLAYED in twins.check(steps=5)) == (keeps is None)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "count"), [("bart", 5), (HYBRID, 5), ("t5", 7)])
def test_beam_search_which_replaces_what_the_cache_holds(name, count, of):
    twins = of(name)
    assert twins.check(twins.generate, batch=1, num_beams=2, count=count)[REPLAYED] >= 2


def test_each_request_keeps_its_own_states(hybrid):
    def scale(cache):
        for each in states_of(cache):
            each.mul_(3)

    def both(model):
        return decoding(hybrid)(model) + decoding(hybrid, scale)(model)

    assert hybrid.check(both) == {REPLAYED: 4}


@pytest.mark.thorough
def test_what_no_layer_reads_may_differ(hybrid):
    def annotate(cache):
        cache.notes, cache.itself = {"seen": torch.ones(2), "by": object()}, cache

    assert hybrid.check(decoding(hybrid, annotate)) == {REPLAYED: 2}
    assert hybrid.check(decoding(hybrid, annotate, batch=2)) == {CAPTURED: 1, REPLAYED: 1}


@pytest.mark.thorough
def test_a_cache_that_records_its_past_is_left_to_its_own_code(hybrid):
    ways = hybrid.check(decoding(hybrid, lambda cache: cache.layers[0].activate_past_recording()))
    assert not {CAPTURED, REPLAYED} & {*ways}
    assert hybrid.check(decoding(hybrid)) == {REPLAYED: 2}


@pytest.mark.thorough
def test_states_that_share_memory_are_not_copied(hybrid):
    def share(cache):
        layer = cache.layers[0]
        memory, like = layer.recurrent_states[0].view(torch.bfloat16), layer.conv_states[0]
        layer.conv_states[0] = memory.flatten()[: like.numel()].view_as(like).zero_()

    hybrid.check_uncaptured("share memory", run=decoding(hybrid, share, steps=1))


@pytest.mark.thorough
def test_a_replaced_method_of_the_cache_runs_on_each_step(hybrid, monkeypatch):
    stock = cache_utils.LinearAttentionLayer.update_recurrent_state

    def halving(self, states, *args, **kwargs):
        return stock(self, states / 2, *args, **kwargs)

    monkeypatch.setattr(cache_utils.LinearAttentionLayer, "update_recurrent_state", halving)
    hybrid.check_uncaptured("halving", run=decoding(hybrid))


@pytest.mark.thorough
@pytest.mark.usefixtures("trusted")
@pytest.mark.parametrize("place", [vars, lambda layer: layer.conv_kernel_size], ids=["own", "dict"])
def test_a_count_in_python_goes_on(place, of, monkeypatch):
    twins, stock = of(HYBRID), cache_utils.LinearAttentionLayer.update_recurrent_state

    def counting(self, states, *args, **kwargs):
        if place is vars:
            count = self.count = getattr(self, "count", 0) + 1
        else:
            count = place(self)["count"] = place(self).get("count", 0) + 1
        return stock(self, states * count, *args, **kwargs)

    monkeypatch.setattr(cache_utils.LinearAttentionLayer, "update_recurrent_state", counting)
    assert not {CAPTURED, REPLAYED} & {*twins.check(decoding(twins, steps=6))}


@pytest.mark.thorough
def test_after_an_error_the_states_are_as_far_as_eagers(hybrid, monkeypatch):
    def failing(*args, **kwargs):
        raise torch.OutOfMemoryError

    def run(model):
        caches = []

        def spoil(cache):
            caches.append(cache)
            patched.setattr(*((Gaps, "run") if model is hybrid.model else eagers), failing)

        eagers = model.model.layers[1].self_attn, "forward"
        with monkeypatch.context() as patched, pytest.raises(torch.OutOfMemoryError):
            decoding(hybrid, spoil)(model)
        return states_of(caches[0])

    assert hybrid.check(run) == {REPLAYED: 1}


@pytest.mark.thorough
def test_a_capture_does_not_keep_the_cache_that_it_saw(of, request):
    twins, held = of(HYBRID), []
    twins.check(decoding(twins, steps=1, batch=2))
    request.addfinalizer(gc.enable)
    gc.disable()
    run = decoding(twins, lambda cache: held.append(weakref.ref(cache)), steps=1)
    assert twins.check(run) == {CAPTURED: 1}
    assert [each() for each in held] == [None, None]


@pytest.mark.thorough
def test_another_backend_for_convolutions_needs_another_capture(hybrid, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert hybrid.check(decoding(hybrid)) == {CAPTURED: 1, REPLAYED: 1}


@pytest.mark.thorough
def test_a_state_with_gaps_is_left_to_eager(hybrid):
    def spread(cache):
        states = cache.layers[0].recurrent_states
        states[0] = states[0].repeat_interleave(2, -1)[..., ::2]

    hybrid.check_uncaptured("cannot be copied", run=decoding(hybrid, spread))


@pytest.mark.thorough
def test_with_no_room_to_copy_the_states_it_is_not_tried_on_each_step(of, monkeypatch):
    twins, tries = of(HYBRID), []

    def short(tensor):
        tries.append(tensor.shape)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(epochs, "layout", SimpleNamespace(empty_as=short))
    twins.check_uncaptured("too little free memory", run=decoding(twins))
    assert len(tries) == 1


def test_a_list_of_heads_is_not_taken_for_the_layers(build, device):
    @torch.no_grad()
    def run(model):
        tokens = torch.arange(8, device=device).view(2, 4)
        made = model(tokens[:, :2], use_cache=True)
        kept = {name: each for name, each in made.items() if hasattr(each, "get_seq_length")}
        return [model(each, use_cache=True, **kept).logits for each in tokens[:, 2:].split(1, 1)]

    def make():
        torch.manual_seed(0)
        sizes = SIZES | {"num_hidden_layers": 1, "ffn_dim": 32, "num_attention_heads": 2}
        tokens = {"num_codebooks": 2, "pad_token_id": 0, "bos_token_id": 0}
        model = transformers.MusicgenForCausalLM(
            transformers.MusicgenDecoderConfig(**sizes, **tokens)
        )
        return model.to(device, torch.bfloat16).eval()

    twins = build()
    twins.model, twins.eager = pf.patch(make(), graphs=True), make()
    assert sum(twins.check(run).values()) == 2


@pytest.mark.thorough
def test_captures_stay_within_the_budget(of):
    twins = of(HYBRID, graph_bytes=100)
    twins.check_uncaptured("100 bytes of graph_bytes", run=decoding(twins))
    pf.patch(twins.model, graphs=True, graph_bytes=3 * budget.GRAPH_BYTES)
    for batch in (1, 2, 1, 2):
        assert twins.check(decoding(twins, steps=1, batch=batch)) == {CAPTURED: 1}
    twins.check_uncaptured("has made room", run=decoding(twins, steps=1))
