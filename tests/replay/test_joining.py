"""The fusions that only a capture makes, across the ends of layers."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import portable_fusions as pf
from tests.support.checks import thorough
from tests.support.twins import CAPTURED, REPLAYED

pytestmark = pytest.mark.usefixtures("cuda_order")


def captured(twins, batch=2):
    """The kernels in one capture that join projections or follow a sum, and what was left."""
    assert twins.check(batch=batch, steps=2) == {CAPTURED: 1, REPLAYED: 1}
    blocks = pf.report(twins.model).to_dict()["blocks"]
    [block] = [each for each in blocks if REPLAYED in (each["chains"] or ())]
    sums = sum(n for name, n in block["chains"].items() if name.startswith("add_pow_mean"))
    return block["chains"].get("linear_qkv.one_launch", 0), sums, " ".join(block["notes"])


@pytest.mark.parametrize(
    ("family", "projections"), [("llama", 2), *thorough(("phi3", 0), ("qwen2", 0))]
)
def test_every_sum_but_the_last_joins_a_norm(family, projections, build):
    assert captured(build(f"{family}-tiny", blocks=2)) == (projections, 3, "")


@pytest.mark.thorough
def test_many_rows_keep_the_projections_apart_even_in_strict_mode(build):
    with pf.mode("auto", strict=True):
        assert captured(build(), batch=17)[:2] == (0, 1)


def scales_the_stream(self, hidden_states, **options):
    update = self.self_attn(self.input_layernorm(hidden_states), **options)[0]
    return hidden_states * 0.5 + update


def writes_an_update_after_adding_it(self, hidden_states, **options):
    update = self.self_attn(self.input_layernorm(hidden_states), **options)[0]
    total = hidden_states + update
    torch.neg_(update)
    return total


@pytest.mark.parametrize(
    "forward", [writes_an_update_after_adding_it, *thorough(scales_the_stream)]
)
@pytest.mark.usefixtures("trusted")
def test_a_layer_that_does_more_is_captured_and_fused(forward, build, monkeypatch):
    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    assert captured(build())[0] == 1
