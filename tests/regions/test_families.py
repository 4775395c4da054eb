"""``patch`` on each supported family's real classes, at a tiny size."""

import pytest
import torch

import portable_fusions as pf
from portable_fusions import compat
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.kernels import launcher
from tests.support.checks import assert_identical, thorough

# Both streams of a joint block, apart from its heads and its activation. A `cat` copies values.
JOINT = {"layer_norm_add_mul": 2, "cat": 2, "mul_add_layer_norm": 2, "mul_add": 2}
SINGLE = {"layer_norm_add_mul": 1, "rms_norm_neg_mul_add": 2, "cat": 1, "mul_add": 1}
CAST_NORM = "pow_mean_add_rsqrt_mul"
BY_DEVICE = "clone", "linear_qkv.one_launch"  # whose use depends on its attention and its BLAS
CHAINS = {
    "flux2-tiny": [
        {**JOINT, "rms_norm_neg_mul_add": 4, "silu_mul": 2},
        {**SINGLE, "silu_mul": 1},
    ],
    "flux1-tiny": [
        {**JOINT, "rms_norm_neg_mul_add": 4, "gelu": 2},
        {**SINGLE, "layer_norm_add_mul": 2, "gelu": 1},  # its norm joins the streams
    ],
    "sd3.5-tiny": [  # with a second attention, plain, and last
        {**JOINT, CAST_NORM: 6, "gelu": 2},
        {**JOINT, CAST_NORM: 4, "gelu": 2},
        {**JOINT, CAST_NORM: 4, "gelu": 1, "mul_add_layer_norm": 1, "mul_add": 1},
    ],
    "qwen-image-tiny": [{**JOINT, CAST_NORM: 4, "gelu": 2}],
    "wan-tiny": [
        {
            **{"add_layer_norm_mul": 2, "rms_norm_mul_sub_add": 2, "rms_norm": 2},
            **{"add": 1, "mul_add_layer_norm": 1, "mul_add": 1, "gelu": 1},
        }
    ],
}
QUICK = "flux2-tiny", "wan-tiny"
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


def blocks_in(report):
    return [each for each in report["blocks"] if each["block"].endswith("Block")]


def kernels(block):
    return {name: count for name, count in block["chains"].items() if name not in BY_DEVICE}


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("name", [*QUICK, *thorough(*sorted(CHAINS.keys() - QUICK))])
def test_the_same_kernels_run_at_every_size_and_the_third_costs_nothing(
    name, device, traces, monkeypatch
):
    monkeypatch.setattr(launcher, "_binaries", {})
    costs, blocks = [], None if name == "sd3.5-tiny" else 1  # whose three differ
    # Its patch embedding runs along the tokens, so their number's alignment is compiled in.
    sizes = (48, 80, 112, 48) if name == "sd3.5-tiny" else (48, 64, 32, 80)
    for report in run(name, device, "bfloat16", sizes=sizes, blocks=blocks):
        found, expected = [*map(kernels, blocks_in(report))], CHAINS[name]
        if compat.RELEASE < (2, 9):  # where RMSNorm is several steps, and so has another name
            found, expected = ([sum(each.values()) for each in side] for side in (found, expected))
        assert found == expected
        assert not any(block["notes"] for block in blocks_in(report))
        costs.append((len(traces), len(launcher._binaries)))
    assert costs[1] == costs[2] == costs[3]


@pytest.mark.parametrize("name", ["flux2-tiny", *thorough("wan-tiny")])
def test_the_kernels_compiled_during_the_first_call_are_those_that_run(name, device, monkeypatch):
    list(run(name, device, "bfloat16", sizes=[64], blocks=1))  # which settles each spelling
    work = Workload(Job(name, str(device), "bfloat16", seed=0, size=64, blocks=1))
    model, early, started = work.contender("patched"), set(), set()
    start_of = launcher.Binary.start_of
    monkeypatch.setattr(launcher.Binary, "compile_ahead", lambda binary: early.add(binary))
    monkeypatch.setattr(launcher.Binary, "start_of", lambda *a: started.add(a[0]) or start_of(*a))
    work.denoise(model, 1)
    compiled = set(early)
    work.denoise(model, 1)
    assert compiled == started != set()


def test_nothing_is_compiled_while_dynamo_is_off(device, monkeypatch):
    early = []
    monkeypatch.setattr(launcher, "start_toolchain", lambda *where: None)
    monkeypatch.setattr(launcher.Binary, "compile_ahead", lambda binary: early.append(binary))
    work = Workload(Job("qwen-image-tiny", str(device), "bfloat16", seed=0))
    with torch.compiler.set_stance("force_eager"):
        work.denoise(work.contender("patched"), 3)
    assert early == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", CHAINS)
def test_other_dtypes(name, dtype, device):
    [report] = run(name, device, dtype, sizes=[64])
    assert report["fused"] >= 12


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
    text = {"layer_norm_add_mul": 1, "mul_add_layer_norm": 1, "mul_add": 1}
    image = {"layer_norm_eq_where_add_mul": 1, "eq_where_mul_add_layer_norm": 1}
    expected = {**text, **image, "eq_where_mul_add": 1, CAST_NORM: 4, "cat": 3, "gelu": 2}
    assert kernels(blocks_in(pf.report(model).to_dict())[0]) == expected


def test_under_torch_compile_a_patched_block_is_the_original(device):
    torch.compiler.reset()
    work = Workload(Job("wan-tiny", str(device), "bfloat16", seed=0, blocks=1))
    model = work.contender("patched")
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_identical(work.denoise(model, 1), work.denoise(work.model, 1))
    assert pf.report(model).to_dict()["fused"] == 0
