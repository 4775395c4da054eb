"""Another package adds a backend by entry point. A broken one is reported and skipped."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import portable_fusions as pf
from portable_fusions import backends
from portable_fusions.cli import info, main
from tests.support.checks import arguments, assert_eager, assert_fused

GOOD = "BACKEND = {'target': 'cpu', 'lanes': 64, 'warps': 64, 'sums_like': 'cuda'}"


@pytest.fixture
def install(device, unprobed, tmp_path, monkeypatch):
    """Call it to install a package whose module has this source."""
    if device.type != "cpu":
        pytest.skip("needs the interpreter")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(backends, "_found", {})
    packages = []

    def install(source, name="cpu", package="acme"):
        (tmp_path / f"{package}.py").write_text(source)
        metadata = tmp_path / f"{package}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        entry = f"[portable_fusions.backends]\n{name} = {package}:BACKEND\n"
        (metadata / "entry_points.txt").write_text(entry)
        packages.append(package)

    yield install
    for package in packages:
        sys.modules.pop(package, None)


@pytest.fixture
def listed(capsys, monkeypatch):
    monkeypatch.setattr(info, "CASES", [])
    return lambda: main(["info", "--json"]) or json.loads(capsys.readouterr().out)


def test_a_plugins_device_gets_kernels(install, listed, randn):
    install(GOOD)
    assert_fused(pf.swiglu, randn(3, 64), randn(3, 64))
    assert "layer_norm" in pf.explain(pf.layer_norm_modulate, *randn(3, 16, 64)).kernel
    document = listed()
    assert document["plugins"] == [{"name": "cpu", "package": "acme", "problem": None}]
    assert document["devices"][0]["registry"] == "cpu"


def test_a_device_needs_no_known_order(install, randn):
    install("BACKEND = {'target': 'cpu', 'warps': 32}")
    args = arguments(pf.layer_norm_modulate, randn, 3, 64)
    assert_fused(pf.layer_norm_modulate, *args, kernel="layer_norm_add_mul")


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [("f'{device} is too old'", "cpu is too old"), ("1 / 0", "refusal raised ZeroDivisionError")],
)
def test_a_plugin_can_refuse_a_device(refusal, reason, install, randn):
    install(f"BACKEND = {{'target': 'cpu', 'refusal': lambda device: {refusal}}}")
    assert_eager(pf.swiglu, randn(8), randn(8), because=reason)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import a_driver_that_is_missing", "raised ModuleNotFoundError"),
        ("raise SystemExit('no licence')", "raised SystemExit (no licence)"),
        ("", "raised AttributeError"),
        ("BACKEND = 3", "not a dict"),
        ("BACKEND = {}", "its target must be"),
        ("BACKEND = {'target': 'cpu', 'lanes': 48}", "a power of two up to 64, not 48"),
        ("BACKEND = {'target': 'cpu', 'sums_like': 'tpu'}", "one of cuda, rocm, xpu"),
        ("BACKEND = {'target': 'cpu', 'name': 'x'}", "unknown key 'name'"),
    ],
)
def test_a_broken_plugin_is_reported_and_skipped(source, problem, install, listed, randn):
    install(source)
    with pytest.warns(RuntimeWarning, match="the cpu backend of acme is skipped"):
        assert_eager(pf.swiglu, randn(8), randn(8), because=problem)
    assert_eager(pf.swiglu, randn(9), randn(9), because=problem)  # and no second warning
    assert problem in listed()["plugins"][0]["problem"]


def test_a_broken_plugin_does_not_hide_a_sound_one(install, randn):
    install("raise OSError", package="aaa")
    install(GOOD, package="bbb")
    with pytest.warns(RuntimeWarning, match="backend of aaa is skipped"):
        assert_fused(pf.swiglu, randn(8), randn(8))


def test_a_plugin_cannot_replace_a_built_in_registry(install, capsys, monkeypatch):
    install("raise AssertionError('[red]imported')", name="xpu")
    install("raise OSError('[red]no card')", name="npu", package="other")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert "Backend xpu of acme: skipped: portable_fusions already serves xpu" in output
    assert "raised OSError ([red]no card)" in output


def test_a_noisy_plugin_with_a_broken_driver_leaves_the_json_whole(install, listed, monkeypatch):
    driver = SimpleNamespace(is_available=lambda: 1 / 0)
    monkeypatch.setattr(torch, "get_device_module", lambda kind: driver if kind == "npu" else None)
    install("print('hello'); BACKEND = {'target': 'npu', 'refusal': None}", name="npu")
    assert "ZeroDivisionError" in listed()["plugins"][0]["problem"]
