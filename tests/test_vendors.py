"""Dispatch on simulated XPU, ROCm and MPS devices, through torch's old and new device APIs."""

import dataclasses
from unittest import mock

import pytest
import torch

import portable_fusions as pf
from portable_fusions import backends, gate
from portable_fusions.kernels.launcher import Runner
from tests.support import registries
from tests.support.checks import arguments, assert_eager, assert_fused
from tests.support.devices import Machine

either_api = pytest.mark.parametrize("api", ["old", "new"])
either_vendor = pytest.mark.parametrize("vendor", ["rocm", "xpu"])


@pytest.fixture
def simulate(device, checks, monkeypatch):
    """Call it for a machine. Its ``launches`` list the device and stream of each."""
    if device.type != "cpu":
        pytest.skip("needs the interpreter")
    start = Runner._start_ordinarily
    monkeypatch.setattr(Runner, "_compile", lambda *arguments: None)

    def simulate(vendor, api="new"):
        machine = Machine(monkeypatch, vendor, api)
        machine.launches = []

        def launch(runner, *arguments):
            machine.launches.append((machine.current, runner._device.raw_stream()))
            start(runner, *arguments)

        monkeypatch.setattr(Runner, "_start_ordinarily", launch)
        return machine

    return simulate


@pytest.fixture
def quickly(monkeypatch):
    from portable_fusions.backends import ladders

    build = ladders.build
    monkeypatch.setattr(ladders, "build", lambda profile: build(registries.quickened(profile)))


@either_api
@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(("vendor", "guard"), [("rocm", "sign"), ("xpu", "bits")])
def test_the_vendors_kernel_runs_on_the_tensors_device(vendor, guard, api, simulate, checks, randn):
    machine = simulate(vendor, api)
    assert_fused(pf.swiglu, randn(3, 64), randn(3, 64))
    [signature] = checks
    assert (signature.device, dict(signature.constants)["GUARD"]) == (machine.device, guard)
    assert set(machine.launches) == {(1, 101)}
    assert machine.current == 0


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(("vendor", "api"), [("rocm", "old"), ("rocm", "new"), ("xpu", "new")])
def test_capture_is_respected_on_the_tensors_device_alone(vendor, api, simulate, checks, randn):
    machine, args = simulate(vendor, api), (randn(3, 64), randn(3, 64))
    machine.capturing = {1}
    assert_eager(pf.swiglu, *args, because="graph capture")
    assert checks == machine.launches == []
    machine.capturing = {0}
    assert_fused(pf.swiglu, *args)
    machine.capturing, machine.launches[:] = {1}, []
    assert_fused(pf.swiglu, *(each[:2] for each in args))
    assert len(checks) == len(machine.launches) == 1


@either_api
def test_mps_runs_eager_and_says_why(api, simulate, randn):
    machine = simulate("mps", api)
    assert_eager(pf.swiglu, randn(3, 64), randn(3, 64), because="no kernels for mps")
    assert machine.launches == []


@pytest.mark.thorough
def test_packed_swiglu_on_xpu_at_one_of_four_ranks_of_flux2_dev(simulate, checks, randn):
    """The registry as shipped chooses the kernel. Larger blocks then let the interpreter run it."""
    machine, x = simulate("xpu"), randn(4608, 2 * 4608)
    assert_fused(pf.packed_swiglu, x[:2], kernel="packed_swiglu:sycl")
    assert pf.explain(pf.packed_swiglu, x).kernel == "packed_swiglu:sycl"
    assert len(checks) == 1

    from portable_fusions.backends import ladders

    backends._found[machine.device].ladders.update(
        ladders.build(registries.quickened(registries.profile("xpu"), block=2**15))
    )
    out = x.new_empty(4608, 4608)
    with pf.mode("auto", strict=True):
        pf.packed_swiglu(x[:2], out=out[:2])
        pf.packed_swiglu(x, out=out)
    gate, up = x.chunk(2, -1)
    assert torch.equal(
        out.view(torch.int16), (torch.nn.functional.silu(gate) * up).view(torch.int16)
    )


@pytest.mark.usefixtures("quickly")
@either_vendor
def test_a_forced_registry_keeps_the_devices_own_compiler(vendor, simulate, monkeypatch, randn):
    monkeypatch.setenv(backends.VARIABLE, vendor)
    backend = backends.for_device(simulate("cuda").device)
    assert (backend.name, backend.target) == (vendor, "cuda")
    assert_fused(pf.swiglu, *arguments(pf.swiglu, randn, 3, 64), kernel="swiglu")


def test_an_unknown_forced_registry_is_named(simulate, monkeypatch, randn):
    monkeypatch.setenv(backends.VARIABLE, "tpu")
    simulate("xpu")
    with pytest.raises(ValueError, match="'tpu' in PORTABLE_FUSIONS_REGISTRY; valid registries"):
        pf.swiglu(randn(8), randn(8))


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("vendor", ["cuda", "rocm", "xpu"])
def test_a_launch_whose_threads_overflow_32_bits_is_refused(vendor, simulate, randn):
    machine, x = simulate(vendor), randn(2, 64)
    ladders = backends.for_device(machine.device).ladders
    kernel = ladders["packed_swiglu"][-1]
    huge = dataclasses.replace(
        kernel, plan=lambda call: dataclasses.replace(kernel.plan(call), programs=2**26)
    )
    ladders["packed_swiglu"] = (huge,)
    with mock.patch.object(gate, "admit"):  # which would run it
        decision = pf.explain(pf.packed_swiglu, x)
    assert (decision.kernel is None) == ("32 bits" in decision.reason) == (vendor != "cuda")


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize("code", ["OUT_OF_DEVICE_MEMORY", "OUT_OF_RESOURCES"])
@pytest.mark.parametrize("where", ["launch", "probes"])
def test_a_full_intel_gpu_retires_nothing(where, code, simulate, randn):
    simulate("xpu")
    x, full = randn(2, 64), RuntimeError(f"level_zero backend failed (UR_RESULT_ERROR_{code})")
    owner, name = (Runner, "_start_ordinarily") if where == "launch" else (gate, "probes")
    with mock.patch.object(owner, name, side_effect=full):
        assert_eager(pf.packed_swiglu, x, because="too little free memory")
    assert_fused(pf.packed_swiglu, x)


@pytest.mark.usefixtures("quickly")
def test_an_intel_gpu_without_a_compiler_is_told_what_it_needs(simulate, monkeypatch, randn):
    simulate("xpu")
    missing = RuntimeError("Failed to find C++ compiler.")
    monkeypatch.setattr(Runner, "_compile", mock.Mock(side_effect=missing))
    with pytest.warns(RuntimeWarning, match="point CXX at one.*Level Zero's headers"):
        assert_eager(pf.packed_swiglu, randn(2, 64), because="install g++")
