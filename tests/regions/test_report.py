"""What a patched model says about itself."""

import json
import logging
import re

import pytest
import torch
import transformers

import portable_fusions as pf
from portable_fusions.regions import reasons
from tests.support.programs import blocks, glu, llama

pytestmark = pytest.mark.usefixtures("unprobed")


def test_the_verdict_follows_a_model_through_its_life(randn):
    model, x = blocks(lambda m, x: glu(x).cumsum(0)), randn(4, 64)
    assert str(pf.report(model)).startswith("Not patched.")
    assert pf.report(pf.patch(model)).to_dict()["status"] == "not_called"
    model(x), model(x)
    report = pf.report(model)
    assert repr(report).startswith("Fused 66% of the fusable work.")
    [left] = json.loads(json.dumps(report.to_dict()))["left"]
    assert (left["what"], left["code"], round(left["share"], 2)) == ("cumsum", "unknown_op", 0.33)
    assert report.to_dict()["traces"]["count"] == 1
    assert min(report.to_dict()[kind]["seconds"] for kind in ("traces", "checks")) > 0
    assert pf.report(pf.unpatch(model)).to_dict()["status"] == "not_patched"


def test_a_missing_no_grad_is_warned_of_once(randn, recwarn):
    x = randn(4, 64)
    model = pf.patch(blocks(lambda m, x: glu(x) * m.weight, weight=torch.nn.Parameter(x[0])))
    model(x), model(x)
    [warning] = [str(each.message) for each in recwarn if "portable" in str(each.message)]
    assert "nothing was fused: gradients are needed" in warning
    report = pf.report(model).to_dict()
    assert report["verdict"].startswith("Patched, nothing fused: gradients are needed")
    assert {call["code"] for call in report["calls"]} == {"gradients"}


def test_a_missing_no_grad_is_warned_of_in_a_method_that_goes_round_forward(randn, recwarn):
    class Coder(torch.nn.Module):
        def forward(self, x):
            return self.decode(x)

        def decode(self, x):
            return self.decoder(x)

    x, model = randn(4, 64), Coder()
    model.decoder = blocks(lambda m, x: glu(x) * m.weight, weight=torch.nn.Parameter(x[0]))
    pf.patch(model).decode(x), model.decode(x), model(x)
    [warning] = [str(each.message) for each in recwarn if "portable" in str(each.message)]
    assert "Coder is patched, but nothing was fused: gradients are needed" in warning


@torch.no_grad()
def test_the_share_names_what_it_leaves_out(device):
    model = pf.patch(llama(device, layers=3))
    pf.unpatch(model.model.layers[1:])
    model(torch.ones(1, 3, dtype=torch.long, device=device))
    verdict, *lines = str(pf.report(model)).splitlines()
    assert verdict.endswith("apart from what is not patched: 2 x LlamaDecoderLayer.")
    assert "Not counted: the code around the blocks, in LlamaForCausalLM, LlamaModel" in lines


def test_strict_mode_fails_a_model_with_nothing_to_fuse(randn):
    model = pf.patch(blocks(lambda m, x: x.cumsum(0)))
    with pf.mode("auto", strict=True), pytest.raises(pf.FallbackError, match="nothing was fused"):
        model(randn(4, 64))


def test_traces_and_verdicts_are_logged(randn, checks, caplog):
    model, x = pf.patch(blocks(lambda m, x: glu(x) * 3)), randn(4, 64)
    with caplog.at_level(logging.INFO, "portable_fusions"):
        model(x), model(x)
    assert re.search(r"trace of Model in [\d.]+ s", caplog.text)
    assert re.search("check of silu_mul on .*: verified identical", caplog.text)


def test_a_pipeline_of_transformers_is_patched_by_its_model(device):
    pipeline = transformers.TextGenerationPipeline.__new__(transformers.TextGenerationPipeline)
    pipeline.model = llama(device, layers=2)
    with torch.no_grad():
        pf.patch(pipeline).model(torch.ones(1, 3, dtype=torch.long, device=device))
    [component] = pf.report(pipeline).to_dict()["components"]
    assert (component["name"], component["status"]) == ("model", "fused")


@pytest.mark.parametrize("name", ["plain", "webhooks", "TritonServer", "quantized", "subclasses"])
def test_a_code_does_not_depend_on_the_users_names(name):
    assert reasons.code_of(f"it has tensor ops inside a `try`, in /{name}/a.py") == "python_step"
    assert reasons.code_of(f"it calls {name}, which is cached") == "python_step"
    assert reasons.code_of(f"its {name} has a hook or a forward of its own") == "hook"
    assert reasons.code_of(f"the code of {name} is foreign", reasons.STEP) == "not_replayed"


def test_a_trusted_trace_whose_calls_all_run_eager_has_fused_nothing(randn):
    model = pf.patch(blocks(lambda m, x: glu(x)))
    model(randn(0, 64)), model(randn(0, 64))
    report = pf.report(model).to_dict()
    assert (report["status"], report["code"]) == ("nothing_fused", "unsupported")


def test_the_share_falls_while_numbers_change_and_returns_when_one_stays(randn):
    class Scaling(torch.nn.Module):
        def forward(self, x, factor):
            return x * factor + x

    model, x = pf.patch(Scaling()), randn(4, 64)
    for factor in range(2, 20):
        model(x, factor)
    assert {each["code"] for each in pf.report(model).to_dict()["left"]} == {"changing"}
    before = pf.report(model).to_dict()["fused"]
    for _ in range(258):
        assert torch.equal(model(x, 99), x * 99 + x)
    report = pf.report(model).to_dict()
    assert (report["share"], report["fused"] - before) == (1, 2)


def test_the_warning_names_a_hook_that_leaves_nothing_to_fuse(randn):
    model = pf.patch(blocks(lambda m, x: m.act(x * x) * x, act=torch.nn.SiLU()))
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *call: None)
    with hook, pytest.warns(RuntimeWarning, match="nothing was fused: .* a global module hook"):
        model(randn(4, 64))
