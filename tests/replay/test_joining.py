"""The fusions that only a capture makes, and the layers that must go without them."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import portable_fusions as pf
from portable_fusions.replay import joining
from tests.support.checks import counts, thorough
from tests.support.twins import CAPTURED, REPLAYED

pytestmark = pytest.mark.usefixtures("cuda_order")
SPANNING = ("linear_qkv", "residual_llama_rms_norm", "residual_gemma_rms_norm")


def captured(twins, batch=2):
    """The launches of each op in one capture, and what the report says was left."""
    assert twins.check(batch=batch, steps=2) == {CAPTURED: 1, REPLAYED: 1}
    made = {
        op: n for (op, kernel, _), n in counts(twins.model).items() if op in SPANNING and kernel
    }
    return made, " ".join(pf.report(twins.model).to_dict()["blocks"][0]["notes"])


@pytest.mark.parametrize(
    ("family", "expected", "left"),
    [
        ("llama", {"linear_qkv": 2, "residual_llama_rms_norm": 3}, ""),
        *thorough(
            ("gemma2", {"linear_qkv": 2, "residual_gemma_rms_norm": 3}, ""),
            ("phi3", {"residual_llama_rms_norm": 3}, ""),
            ("qwen2", {"residual_llama_rms_norm": 3}, "has a bias"),
        ),
    ],
)
def test_every_sum_but_the_last_joins_a_norm(family, expected, left, build):
    made, notes = captured(build(f"{family}-tiny", blocks=2))
    assert made == expected
    assert left in notes if left else not notes


@pytest.mark.thorough
def test_many_rows_keep_the_projections_apart_even_in_strict_mode(build):
    with pf.mode("auto", strict=True):
        made, notes = captured(build(), batch=17)
    assert made == {"residual_llama_rms_norm": 1}
    assert "more than 16 rows" in notes


def scales_the_stream(self, hidden_states, **options):
    update = self.self_attn(self.input_layernorm(hidden_states), **options)[0]
    return hidden_states * 0.5 + update


def writes_an_update_after_adding_it(self, hidden_states, **options):
    update = self.self_attn(self.input_layernorm(hidden_states), **options)[0]
    total = hidden_states + update
    torch.neg_(update)
    return total


@pytest.mark.parametrize(
    ("forward", "because"),
    [(writes_an_update_after_adding_it, "other bits"), *thorough((scales_the_stream, "TypeError"))],
)
@pytest.mark.usefixtures("trusted")
def test_a_layer_that_does_more_is_captured_as_it_is(forward, because, build, monkeypatch):
    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    assert because in captured(build())[1]


@pytest.mark.thorough
def test_an_error_in_joining_still_leaves_a_capture(build, monkeypatch):
    monkeypatch.setattr(joining, "plain_weights", None)
    made, notes = captured(build())
    assert not made
    assert "TypeError" in notes
