import json

import pytest
import torch

from portable_fusions import device as devices
from portable_fusions import modes
from portable_fusions.cli import compare, flux2, main, verify

QUICK = ("--rounds=1", "--steps=2", "--size=32")


@pytest.fixture
def run(capsys):
    def run(*argv, status=0):
        assert main(argv) == status
        output = capsys.readouterr()
        if "--json" in argv:
            return json.loads(output.out)
        return output.err if status == 2 else output.out

    return run


def test_info_names_a_kernel_for_every_op_and_dtype(run, device):
    document = run("info", "--json", f"--device={device}")
    [entry] = document["devices"]
    assert (document["schema_version"], document["versions"]["torch"]) == (1, torch.__version__)
    assert [bool(row["kernel"]) for row in entry["ops"]] == [True] * 12


def test_info_and_verify_say_why_there_is_no_kernel(run):
    assert "no kernels for cpu" in run("info", "--device=cpu")
    assert "Nothing to verify: no kernels for cpu" in run("verify", "--device=cpu")
    assert run("verify", "--device=cpu", "--json")["status"] == "no kernels"


@pytest.fixture
def short_verify(monkeypatch):
    monkeypatch.setattr(verify, "TOKENS", 3)
    monkeypatch.setattr(verify, "WIDTHS", (512,))


@pytest.mark.usefixtures("short_verify")
def test_verify_checks_every_rung(run, default_backend, device):
    document = run("verify", "--json")
    rungs = {kernel.name for ladder in default_backend.ladders.values() for kernel in ladder}
    assert (document["status"], document["device"]["device"]) == ("passed", str(device))
    assert {check["kernel"] for check in document["checks"]} == rungs
    assert all(check["values_compared"] > 65_536 for check in document["checks"])


@pytest.mark.usefixtures("short_verify")
def test_verify_fails_on_a_wrong_kernel(run, use_ladders):
    from tests.support import planted

    use_ladders(gated_residual=(planted.gated_residual("missing rounding"),))
    assert "2 of 3 checks FAILED" in run("verify", status=1)


@pytest.mark.usefixtures("device")
def test_compare_shows_equal_hashes_and_every_site_fused(run):
    document = run("compare", "flux2-tiny", "--json", *QUICK)
    assert document["eager"]["sha256"] == document["patched"]["sha256"]
    assert (document["status"], document["random_weights"]) == ("passed", True)
    assert (document["report"]["fused"], document["report"]["eager"]) == (26 * 2 * 3, 0)


def test_compare_is_seeded_and_says_when_nothing_is_fused(run):
    def digest(seed):
        output = run("compare", "--device=cpu", f"--seed={seed}", *QUICK)
        assert "flux2-tiny (seeded random weights)" in output
        assert "nothing was fused" in output
        return output.split("SHA-256 ")[1][:64]

    assert digest(1) == digest(1) != digest(2)


def test_compare_fails_when_outputs_differ(run, monkeypatch):
    def spoil(model):
        model.proj_out.register_forward_hook(lambda _, args, output: output * 1.01)
        return model

    monkeypatch.setattr(compare, "patch", spoil)
    assert "FAILED: the outputs differ" in run("compare", "--device=cpu", *QUICK, status=1)


@pytest.mark.parametrize("subfolder", ["", "transformer"])
def test_compare_loads_a_folder_and_prints_its_name_as_text(subfolder, run, tmp_path):
    folder = tmp_path / "[red]{size}:smile:"
    cpu = devices.of(torch.device("cpu"))
    flux2.build("flux2-tiny", cpu, torch.float32, 0).save_pretrained(folder / subfolder)
    output = run("compare", str(folder), "--device=cpu", *QUICK)
    assert "[red]{size}:smile: (checkpoint weights)" in output


@pytest.mark.parametrize(("layers", "message"), [(3, "lacks"), ("x", "Cannot load")])
def test_a_damaged_checkpoint_is_bad_usage(layers, message, run, tmp_path):
    cpu = devices.of(torch.device("cpu"))
    flux2.build("flux2-tiny", cpu, torch.float32, 0).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "num_layers": layers}))
    assert message in run("compare", str(tmp_path), status=2).splitlines()[-1]


@pytest.mark.parametrize("config", [None, "{", "[]", '{"_class_name": "UNet2DModel"}'])
def test_a_folder_without_flux2_is_bad_usage(config, run, tmp_path):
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
