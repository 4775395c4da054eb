"""``patch`` on each supported family's real classes, at a tiny size."""

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workload import Job, Workload
from portable_fusions.kernels.launcher import Runner
from portable_fusions.rewrite import lookahead
from tests.support.checks import assert_identical

# Both streams of a joint block, apart from its attention and its activation.
JOINT = {"layer_norm_modulate": 2, "residual_layer_norm_modulate": 2, "gated_residual": 2}
SINGLE = {"layer_norm_modulate": 1, "rms_norm_rope": 2, "copy": 1, "gated_residual": 1}
TABLES = {"rotary_tables": 1}
CHAINS = {
    "flux2-tiny": [
        {**JOINT, "rms_norm_rope": 4, "packed_swiglu": 2},
        {**SINGLE, "packed_swiglu": 1},
        TABLES,
    ],
    "flux1-tiny": [{**JOINT, "rms_norm_rope": 4}, {**SINGLE, "gelu_tanh": 1}, TABLES],
    "sd3.5-tiny": [  # with a second attention, plain, and last
        {**JOINT, "layer_norm_modulate": 1, "modulate": 2, "gated_residual": 3, "cast_rms_norm": 6},
        {**JOINT, "cast_rms_norm": 4},
        {**dict.fromkeys(JOINT, 1), "cast_rms_norm": 4},
    ],
    "qwen-image-tiny": [{**JOINT, "cast_rms_norm_complex_rope": 4}],
    "wan-tiny": [{"layer_norm_modulate_fp32": 2, "gated_residual_fp32": 2, "strided_rope": 2}],
}
pytestmark = pytest.mark.usefixtures("unprobed")


def run(name, device, dtype, sizes, blocks=None):
    """Yields the patched model's report after each size, having held its output to eager's."""
    model = None
    for size in sizes:
        work = Workload(Job(name, str(device), dtype, seed=0, size=size, blocks=blocks))
        model = model or work.contender("patched")
        with pf.mode("auto", strict=True):
            assert_identical(work.denoise(model, 2), work.denoise(work.model, 2))
        yield pf.report(model).to_dict()


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("name", CHAINS)
def test_the_same_chains_match_at_every_size_and_the_third_costs_nothing(
    name, device, traces, checks
):
    costs, blocks = [], None if name == "sd3.5-tiny" else 1  # whose three differ
    for report in run(name, device, "bfloat16", sizes=(48, 64, 32, 80), blocks=blocks):
        assert [block["chains"] for block in report["blocks"]] == CHAINS[name]
        binaries = {signature._replace(facts=()) for signature in checks}
        costs.append((len(traces), len(binaries)))
    assert costs[1] == costs[2] == costs[3]


@pytest.mark.parametrize(("name", "count"), [("flux2-tiny", 2), ("wan-tiny", 0)])
def test_the_norms_compiled_before_the_trace_are_those_that_run(
    name, count, device, checks, monkeypatch
):
    early = set()
    monkeypatch.setattr(lookahead, "start_toolchain", lambda where: None)
    monkeypatch.setattr(lookahead, "compile_kernels", lambda graph: None)
    monkeypatch.setattr(Runner, "compile_ahead", lambda self, *_: early.add(self._binary[2:]))
    list(run(name, device, "bfloat16", sizes=[64], blocks=1))
    assert len(early) == count
    assert early <= {(each.dtypes, *dict(each.constants).values()) for each in checks}


def test_norms_are_guessed_once_while_dynamo_is_off(device, monkeypatch):
    guesses = []
    monkeypatch.setattr(lookahead, "expect_norms", lambda block, *_: guesses.append(block))
    work = Workload(Job("qwen-image-tiny", str(device), "bfloat16", seed=0))
    with torch.compiler.set_stance("force_eager"):
        work.denoise(work.contender("patched"), 3)
    assert len(guesses) == 1


def test_a_guess_that_fails_starts_nothing(device, randn, monkeypatch):
    started = []
    monkeypatch.setattr(Runner, "compile_ahead", lambda *given: started.append(given))
    nested = torch.nested.nested_tensor([randn(2, 64), randn(3, 64)], layout=torch.jagged)
    for shape, hidden in [(64, nested), ((), randn(2, 64)), ((2, 64), randn(2, 64))]:
        norm = torch.nn.LayerNorm(shape, elementwise_affine=False)
        lookahead.expect_norms(norm, hidden, devices.of(device))
    assert started == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", CHAINS)
def test_other_dtypes(name, dtype, device):
    [report] = run(name, device, dtype, sizes=[64])
    assert report["fused"] >= 12


def test_the_report_names_the_largest_chain_left(device):
    [report] = run("wan-tiny", device, "bfloat16", sizes=[64])
    assert report["blocks"][0]["largest_unfused"][-3:] == ["to", "layer_norm", "to"]


def test_a_batch_with_a_prompt_mask_and_modulation_by_token(device, randn):
    work = Workload(Job("qwen-image-tiny", str(device), "bfloat16", seed=0))
    for module in work.model.modules():
        module.zero_cond_t = True  # as the editing checkpoints have it
    model = work.contender("patched")
    call = {
        "hidden_states": randn(2, 8, 64),
        "encoder_hidden_states": randn(2, 5, 48),
        "encoder_hidden_states_mask": (torch.arange(10, device=device) < 8).view(2, 5),
        "timestep": randn(2).abs(),
        "img_shapes": [[(1, 2, 2), (1, 2, 2)]] * 2,
    }
    with pf.mode("auto", strict=True):
        for _ in range(2):
            assert_identical(model(**call).sample, work.model(**call).sample)
    assert pf.report(model).to_dict()["blocks"][0]["chains"] == CHAINS["qwen-image-tiny"][0]


def test_under_torch_compile_a_patched_block_is_the_original(device):
    torch.compiler.reset()
    work = Workload(Job("wan-tiny", str(device), "bfloat16", seed=0, blocks=1))
    model = work.contender("patched")
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_identical(work.denoise(model, 1), work.denoise(work.model, 1))
    assert pf.report(model).to_dict()["fused"] == 0
