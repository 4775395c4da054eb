"""What a patched model says about itself."""

import json
import logging
import re

import pytest
import torch
import transformers

import portable_fusions as pf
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
