"""After the warm-up in docs/serving.md, no request pays for a trace or a compile."""

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workloads import loading
from tests.support.checks import assert_identical
from tests.support.gpt import GPT
from tests.test_docs import PAGES

pytestmark = pytest.mark.usefixtures("unprobed")


def warm_up():
    namespace = {"torch": torch}
    exec(PAGES["serving.md"][0].partition("\nmodel =")[0], namespace)
    return namespace["warm_up"]


def spent(model):
    report = pf.report(model).to_dict()
    return report["traces"]["count"], report["compiles"]["count"]


@pytest.mark.thorough
def test_a_language_model(device, dtype):
    job = "qwen3-tiny", devices.of(device), dtype, 0, 3
    model, eager = (loading.build_language_model(*job) for _ in range(2))
    warm_up()(pf.patch(model), most_rows=4)
    before = spent(model)
    for rows, length, padding in [(1, 3, 0), (3, 1, 0), (4, 37, 5), (1, 12, 2), (2, 64, 0)]:
        ids = torch.randint(64, (rows, length), device=device)
        mask = (torch.arange(length, device=device) >= padding).expand(rows, -1).long()
        options = {"attention_mask": mask, "max_new_tokens": 3, "pad_token_id": 0}
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(model.generate(ids, **options), eager.generate(ids, **options))
    assert spent(model) == before


@torch.no_grad()
def test_depth_costs_no_further_trace(device, dtype):
    found, ids = [], torch.randint(64, (1, 8), device=device)
    for layers in (2, 20):
        model = GPT(layers=layers).to(device, dtype).eval()
        expected = model(ids)
        assert_identical(pf.patch(model)(ids), expected)
        found.append(spent(model)[0])
    assert found[0] == found[1]
