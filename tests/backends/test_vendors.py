"""Dispatch on simulated XPU, ROCm and MPS devices, through torch's old and new device APIs."""

import dataclasses
from unittest import mock

import pytest
import torch

import portable_fusions as pf
from portable_fusions import backends
from portable_fusions.compiler.kernel import Kernel
from portable_fusions.kernels import launcher
from portable_fusions.runtime import obstacles
from portable_fusions.verify import gate, probes
from tests.support import registries
from tests.support.checks import arguments, assert_eager, assert_fused
from tests.support.devices import Machine

either_api = pytest.mark.parametrize("api", ["old", "new"])
either_vendor = pytest.mark.parametrize("vendor", ["rocm", "xpu"])


@pytest.fixture
def simulate(device, unprobed, checks, monkeypatch):
    """Call it for a machine. Its ``launches`` list the current device and the stream of each."""
    if device.type != "cpu":
        pytest.skip("needs the interpreter")
    compiled = launcher.compiled
    monkeypatch.setattr(launcher, "_binaries", {})

    def simulate(vendor, api="new"):
        machine = Machine(monkeypatch, vendor, api)
        machine.launches = []

        def watched(launch, target):
            def run(*given):
                machine.launches.append((machine.current, given[3]))
                start(*given)

            kernel = compiled(launch, target)
            start, kernel.run = kernel.run, run
            return kernel

        monkeypatch.setattr(launcher, "compiled", watched)
        return machine

    return simulate


@either_api
@pytest.mark.parametrize(("vendor", "guard"), [("rocm", "sign"), ("xpu", "bits")])
def test_the_vendors_kernel_runs_on_the_tensors_device(vendor, guard, api, simulate, randn):
    machine = simulate(vendor, api)
    args = randn(3, 64), randn(3, 64)
    for _ in range(3):
        assert_fused(pf.swiglu, *args)
    assert f'GUARD: tl.constexpr = "{guard}"' in pf.explain(pf.swiglu, *args).source
    assert {where for where, *_ in gate._verdicts} == {machine.device}
    assert set(machine.launches) == {(1, 101)}
    assert machine.current == 0


@pytest.mark.parametrize(("vendor", "api"), [("rocm", "old"), ("rocm", "new"), ("xpu", "new")])
def test_capture_is_respected_on_the_tensors_device_alone(vendor, api, simulate, checks, randn):
    machine, args = simulate(vendor, api), (randn(3, 64), randn(3, 64))
    machine.capturing = {1}
    assert_eager(pf.swiglu, *args, because="graph capture")
    assert checks == machine.launches == []
    machine.capturing = {0}
    assert_fused(pf.swiglu, *args)
    machine.capturing, machine.launches[:], checks[:] = {1}, [], []
    assert_fused(pf.swiglu, *args)
    assert (checks, machine.launches) == ([], [(1, 101)])


@either_api
def test_mps_runs_eager_and_says_why(api, simulate, randn):
    machine = simulate("mps", api)
    assert_eager(pf.swiglu, randn(3, 64), randn(3, 64), because="no kernels for mps")
    assert machine.launches == []


@pytest.mark.thorough
def test_packed_swiglu_on_xpu_at_one_of_four_ranks_of_flux2_dev(simulate, checks, randn):
    """The registry as shipped chooses the kernel. Larger blocks then let the interpreter run it."""
    machine, x = simulate("xpu"), randn(4608, 2 * 4608)
    assert_fused(pf.packed_swiglu, x[:2], kernel="silu_mul")
    assert "sycl.exp" in pf.explain(pf.packed_swiglu, x[:2]).source
    count = len(checks)
    assert_fused(pf.packed_swiglu, x[:9], kernel="silu_mul")
    assert len(checks) == count

    backends._found[machine.device] = registries.quickened(registries.registry("xpu"), block=2**15)
    obstacles.forget()
    out = x.new_empty(4608, 4608)
    with pf.mode("auto", strict=True):
        pf.packed_swiglu(x[:2], out=out[:2])
        pf.packed_swiglu(x, out=out)
    gate, up = x.chunk(2, -1)
    assert torch.equal(
        out.view(torch.int16), (torch.nn.functional.silu(gate) * up).view(torch.int16)
    )


@either_vendor
def test_a_forced_registry_keeps_the_devices_own_compiler(vendor, simulate, monkeypatch, randn):
    monkeypatch.setenv(backends.VARIABLE, vendor)
    backend = backends.for_device(simulate("cuda").device)
    assert (backend.name, backend.target) == (vendor, "cuda")
    assert_fused(pf.swiglu, *arguments(pf.swiglu, randn, 3, 64), kernel="silu_mul")


def test_an_unknown_forced_registry_is_named(simulate, monkeypatch, randn):
    monkeypatch.setenv(backends.VARIABLE, "tpu")
    simulate("xpu")
    with pytest.raises(ValueError, match="'tpu' in PORTABLE_FUSIONS_REGISTRY; valid registries"):
        pf.swiglu(randn(8), randn(8))


@pytest.mark.parametrize("vendor", ["cuda", "rocm", "xpu"])
def test_a_launch_whose_threads_overflow_32_bits_is_refused(vendor, simulate, monkeypatch, randn):
    simulate(vendor)
    launch = Kernel.launch
    monkeypatch.setattr(
        Kernel, "launch", lambda *a: dataclasses.replace(launch(*a), programs=2**26)
    )
    with mock.patch.object(gate, "admit", return_value=0):  # which would run it
        decision = pf.explain(pf.packed_swiglu, randn(2, 64))
    assert (decision.kernel is None) == ("32 bits" in decision.reason) == (vendor != "cuda")


@pytest.mark.parametrize("code", ["OUT_OF_DEVICE_MEMORY", "OUT_OF_RESOURCES"])
@pytest.mark.parametrize("where", ["launch", "probes"])
def test_a_full_intel_gpu_retires_nothing(where, code, simulate, randn):
    simulate("xpu")
    x, full = randn(2, 64), RuntimeError(f"level_zero backend failed (UR_RESULT_ERROR_{code})")
    owner, name = (launcher, "compiled") if where == "launch" else (probes, "check")
    with mock.patch.object(owner, name, side_effect=full):
        assert_eager(pf.packed_swiglu, x, because="too little free memory")
    assert_fused(pf.packed_swiglu, x)


def test_an_intel_gpu_without_a_compiler_is_told_what_it_needs(simulate, monkeypatch, randn):
    simulate("xpu")
    missing = RuntimeError("Failed to find C++ compiler.")
    monkeypatch.setattr(launcher, "compiled", mock.Mock(side_effect=missing))
    with pytest.warns(RuntimeWarning, match="point CXX at one.*Level Zero's headers"):
        assert_eager(pf.packed_swiglu, randn(2, 64), because="install g++")
