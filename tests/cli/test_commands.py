import dataclasses
import json
import re
import sys

import pytest
import torch

from portable_fusions import device as devices
from portable_fusions.cli import bench, info, verify
from portable_fusions.cli.workloads import cases, cold, loading, timing, workload
from portable_fusions.kernels import launcher
from portable_fusions.runtime import modes
from portable_fusions.spec import DTYPES
from tests.support.checks import calls

QUICK = ("--rounds=1", "--steps=2", "--size=32")
NO_KERNEL = [("linear_qkv", "float32")]


@pytest.mark.usefixtures("unprobed")
@pytest.mark.thorough
def test_info_names_a_kernel_for_every_case_and_dtype(run, device, monkeypatch):
    monkeypatch.setattr(info, "WIDTH", 256)
    document = run("info", "--json", f"--device={device}")
    [entry] = document["devices"]
    assert (document["schema_version"], document["versions"]["torch"]) == (1, torch.__version__)
    assert [row["op"] for row in entry["ops"]] == [name for name in cases.BY_NAME for _ in DTYPES]
    assert [(row["op"], row["dtype"]) for row in entry["ops"] if not row["kernel"]] == NO_KERNEL


@pytest.mark.usefixtures("unprobed")
def test_info_shows_each_kernel_or_why_there_is_none(run, device, monkeypatch):
    monkeypatch.setattr(info, "WIDTH", 64)
    monkeypatch.setattr(info, "CASES", [cases.BY_NAME[name] for name in ("swiglu", "linear_qkv")])
    rows = run("info", "--json", f"--device={device}")["devices"][0]["ops"]
    assert [row["kernel"] for row in rows[:3]] == ["silu_mul"] * 3
    assert (rows[-1]["kernel"], rows[-1]["reason"]) == (
        None,
        "one launch needs bfloat16 or float16",
    )
    assert "silu_mul" in run("info", f"--device={device}")


def test_info_and_verify_say_why_there_is_no_kernel(run):
    assert "no kernels for cpu" in run("info", "--device=cpu")
    assert "Nothing to verify: no kernels for cpu" in run("verify", "--device=cpu")
    assert run("verify", "--device=cpu", "--json")["status"] == "no kernels"


@pytest.fixture
def short_verify(monkeypatch):
    monkeypatch.setattr(verify, "TOKENS", 3)
    monkeypatch.setattr(verify, "WIDTHS", (256,))


@pytest.fixture
def verify_only(short_verify, checks, monkeypatch):
    def only(*names):
        monkeypatch.setattr(verify, "CASES", [cases.BY_NAME[name] for name in names])
        monkeypatch.setattr(verify, "PRIMITIVES", ())

    return only


@pytest.mark.usefixtures("short_verify", "checks")
@pytest.mark.thorough
def test_verify_checks_every_case_and_primitive_in_each_dtype(run, device):
    document = run("verify", "--json")
    checks, names = document["checks"], [case.name for case in (*cases.CASES, *cases.PRIMITIVES)]
    assert (document["status"], document["device"]["device"]) == ("passed", str(device))
    assert [check["op"] for check in checks] == [name for name in names for _ in DTYPES]
    assert [(check["op"], check["dtype"]) for check in checks if check["skipped"]] == NO_KERNEL
    assert all(check["skipped"] or check["values_compared"] > 500 for check in checks)


def test_verify_passes_a_right_kernel(run, verify_only):
    verify_only("gated_residual")
    assert "All 3 checks passed" in run("verify")


def test_verify_fails_on_a_wrong_kernel(run, verify_only, monkeypatch):
    def subtracting(launch, stock=launcher.function_of):
        source = re.sub(r"(?m)^(    add\w* = .*?) \+ ", r"\1 - ", launch.source, count=1)
        return stock(dataclasses.replace(launch, source=source))

    verify_only("gated_residual")
    monkeypatch.setattr(launcher, "_binaries", {})
    monkeypatch.setattr(launcher, "function_of", subtracting)
    assert "3 of 3 checks FAILED" in run("verify", status=1)


def test_verify_tells_wrong_products_from_another_order(run, verify_only, monkeypatch):
    verify_only("linear_swiglu")
    fused = cases.BY_NAME["linear_swiglu"].fused
    monkeypatch.setattr(fused, "function", lambda *args, stock=fused.function: stock(*args) * 0.5)
    checks = run("verify", "--json", status=1)["checks"]
    assert "has an error of" in checks[0]["fault"]


@pytest.mark.usefixtures("unprobed")
@pytest.mark.thorough
def test_compare_shows_equal_hashes_and_every_site_fused(run):
    document = run("compare", "flux2-tiny", "--json", *QUICK)
    assert document["eager"]["sha256"] == document["patched"]["sha256"]
    assert (document["status"], document["random_weights"]) == ("passed", True)
    assert document["report"]["eager"] == 0
    assert document["report"]["share"] > 0.95


@pytest.mark.parametrize("name", ["flux1-tiny", "sd3.5-tiny", "qwen-image-tiny", "wan-tiny"])
def test_compare_runs_each_family_from_a_preset_and_from_a_folder(name, run, tmp_path):
    cpu = devices.of(torch.device("cpu"))
    loading.build(name, cpu, torch.bfloat16, 0).save_pretrained(tmp_path)
    for model in (name, str(tmp_path)):
        document = run("compare", model, "--device=cpu", "--json", "--blocks=1", *QUICK)
        assert (document["status"], document["blocks"]) == ("passed", 1)
        assert {block["instances"] for block in document["report"]["blocks"]} == {1}


@pytest.mark.thorough
def test_compare_times_first_calls_in_new_processes(run, monkeypatch):
    seconds, first_call = [], cold.first_call_seconds
    monkeypatch.setattr(
        cold, "first_call_seconds", lambda *job: seconds.append(first_call(*job)) or seconds[-1]
    )
    document = run("compare", "--device=cpu", "--cold", "--json", *QUICK)
    assert [document[label]["first_call_s"] for label in ("eager", "patched")] == seconds


def test_inductor_may_differ_without_failing_the_check(run, monkeypatch):
    def compile_inexactly(block, **options):
        block.attn.norm_q.register_forward_hook(lambda _, args, output: output * 1.5)

    monkeypatch.setattr(torch.nn.Module, "compile", compile_inexactly)
    document = run("compare", "--device=cpu", "--inductor", "--json", *QUICK)
    assert document["inductor"]["differing_share"] > 0 == document["patched"]["differing_share"]
    assert "of outputs differ" in run("compare", "--device=cpu", "--inductor", *QUICK)


@pytest.mark.gpu
def test_compare_measures_memory_and_kernel_time(run):
    document = run("compare", "flux2-tiny", "--profile", "--json", *QUICK)
    for label in ("eager", "patched"):
        assert min(document[label][key] for key in ("peak_bytes", "other_kernel_ms")) > 0


SMALL = ("--tokens=3", "--width=128", "--rounds=1")


@pytest.fixture
def short_bench(monkeypatch):
    monkeypatch.setattr(bench, "SETS", 1)
    monkeypatch.setattr(timing, "_HOST_CALLS", 1)


@pytest.mark.usefixtures("short_bench", "unprobed")
@pytest.mark.thorough
def test_bench_runs_every_case(run):
    rows = run("bench", "--no-peers", "--json", *SMALL)["ops"]
    assert {row["op"] for row in rows if row["kernel"]} == set(cases.BY_NAME)
    assert {(row["fused"]["differing"], row["inductor"]) for row in rows} == {(0, None)}
    assert rows[0]["bytes"] == 3 * 3 * 384 * 2


@pytest.mark.usefixtures("short_bench", "unprobed")
def test_bench_times_a_traced_case_through_fuse(run):
    with calls() as made:
        [row] = run("bench", "clamped_swiglu", "--no-peers", "--json", *SMALL)["ops"]
    assert row["fused"]["differing"] == 0
    assert {kernel for kernel, _ in made} == {row["kernel"]} != {None}


@pytest.mark.usefixtures("short_bench", "device")
def test_bench_counts_a_peers_differing_values_and_says_why_one_is_absent(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda f, **options: lambda *tensors: -f(*tensors))
    monkeypatch.setitem(sys.modules, "liger_kernel.ops.swiglu", None)
    output = run("bench", "swiglu", *SMALL)
    assert "(1,152)" in output
    assert "No liger: ModuleNotFoundError" in output


@pytest.mark.usefixtures("short_bench")
def test_bench_fails_when_a_fused_result_differs(run, monkeypatch):
    monkeypatch.setattr(cases.Case, "as_users_call_it", lambda case: torch.mul)
    assert "FAILED" in run("bench", "swiglu", "--device=cpu", "--no-peers", *SMALL, status=1)


@pytest.mark.usefixtures("short_bench", "device")
@pytest.mark.thorough
def test_bench_takes_each_weight_at_each_row_count(run):
    sizes = ("--weights", "128x64", "--rows", "1", "2")
    rows = run("bench", "linear_swiglu", *sizes, "--no-peers", "--rounds=1", "--json")["ops"]
    assert [(row["shape"][0], row["weight"]) for row in rows] == [(1, [128, 64]), (2, [128, 64])]


def test_frames_are_for_video(run):
    assert "for video" in run("compare", "flux2-tiny", "--frames=5", status=2).splitlines()[-1]


def test_compare_is_seeded_and_says_when_nothing_is_fused(run):
    def digest(seed):
        output = run("compare", "--device=cpu", f"--seed={seed}", *QUICK)
        assert "flux2-tiny (seeded random weights)" in output
        assert "nothing was fused" in output
        return output.split("SHA-256 ")[1][:64]

    assert digest(1) == digest(1) != digest(2)


def test_compare_fails_when_outputs_differ(run, monkeypatch):
    def spoil(model, graphs):
        model.proj_out.register_forward_hook(lambda _, args, output: output * 1.01)
        return model

    monkeypatch.setattr(workload, "patch", spoil)
    assert "FAILED: the outputs differ" in run("compare", "--device=cpu", *QUICK, status=1)


@pytest.mark.parametrize("subfolder", ["", "transformer"])
def test_compare_loads_a_folder_and_prints_its_name_as_text(subfolder, run, tmp_path):
    folder = tmp_path / "[red]{size}:smile:"
    cpu = devices.of(torch.device("cpu"))
    loading.build("flux2-tiny", cpu, torch.float32, 0).save_pretrained(folder / subfolder)
    output = run("compare", str(folder), "--device=cpu", *QUICK)
    assert "[red]{size}:smile: (checkpoint weights)" in output


@pytest.mark.parametrize(("layers", "message"), [(3, "lacks"), ("x", "Cannot load")])
def test_a_damaged_checkpoint_is_bad_usage(layers, message, run, tmp_path):
    cpu = devices.of(torch.device("cpu"))
    loading.build("flux2-tiny", cpu, torch.float32, 0).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "num_layers": layers}))
    assert message in run("compare", str(tmp_path), status=2).splitlines()[-1]


@pytest.mark.parametrize("config", [None, "{", "[]", '{"_class_name": "UNet2DModel"}'])
def test_a_folder_without_a_transformer_is_bad_usage(config, run, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert "valid models" in run("compare", str(tmp_path), status=2).splitlines()[-1]


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["compare", "flux3"], "flux2-klein-4b, flux2-tiny"),
        (["compare", "x" * 300], "flux2-tiny"),
        (["compare", "--mode=fast"], "approximate"),
        (["compare", "--dtype=int8"], "bfloat16"),
        (["compare", "--size=100"], "a multiple of 16"),
        (["compare", "--steps=0"], "from 1 up"),
        (["compare", "wan-tiny", "--frames=6"], "1, 5, 9"),
        (["bench", "relu"], "rms_norm_rope"),
        (["bench", "--width=3"], "a multiple of 2"),
        (["bench", "--weights=64"], "N x K"),
        (["bench", "swiglu", "--rows=2"], "linear_swiglu"),
        (["info", "--device=tpu"], "valid devices"),
        (["verify", "--device=cuda:99"], "cpu"),
        (["benchmark"], "verify"),
        ([], "info, verify, compare"),
    ],
)
def test_bad_usage_gets_one_line_naming_what_is_valid(argv, named, run):
    [line] = run(*argv, status=2).splitlines()
    assert named in line


def test_a_bad_mode_in_the_environment(run, monkeypatch):
    monkeypatch.setenv("PORTABLE_FUSIONS", "fast")
    modes._default.cache_clear()
    assert "in PORTABLE_FUSIONS; valid modes: off, auto, approximate" in run("info", status=2)
