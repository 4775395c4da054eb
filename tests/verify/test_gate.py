"""The gate checks each signature once, survives what fails, and disturbs nothing."""

import contextlib
import threading

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.kernels import launcher
from tests.support import graphs
from tests.support.checks import (
    EAGER,
    KERNELS,
    OPS,
    arguments,
    assert_eager,
    assert_fused,
    assert_identical,
    calls,
    thorough,
)
from tests.support.processes import python

pytest.importorskip("triton")


@pytest.fixture
def failing(checks, monkeypatch):
    """Call it to make so many first launches raise that error."""

    def failing(error, times):
        def compiled(*given):
            if errors:
                raise errors.pop()
            return honest(*given)

        errors, honest = [error] * times, launcher.compiled
        monkeypatch.setattr(launcher, "_binaries", {})
        monkeypatch.setattr(launcher.Binary, "compile_ahead", lambda binary: None)
        monkeypatch.setattr(launcher, "compiled", compiled)

    return failing


@pytest.mark.parametrize("op", OPS)
@pytest.mark.usefixtures("unprobed")
def test_new_lengths_and_batches_are_not_checked_again(op, checks, randn, device):
    others = [] if device.type == "cpu" else [(1, tokens) for tokens in range(1, 301)]
    assert_fused(op, *arguments(op, randn, 1, 1, 512))
    count = len(checks)
    for batch, tokens in [(1, 16), (2, 17), (3, 300), *others]:
        assert_fused(op, *arguments(op, randn, batch, tokens, 512))
    assert len(checks) == count > 0


@pytest.mark.usefixtures("unprobed")
def test_another_dtype_or_alignment_is_a_new_signature(checks, randn):
    x = randn(4, 65)
    for each in (x[:, :64].contiguous(), x[:, :64].half(), x[:, :64]):
        checks.clear()
        assert_fused(pf.packed_swiglu, each)
        assert checks.count("silu_mul") == 2  # on probes, and live


@pytest.mark.parametrize("op", [*thorough(*OPS[:3]), OPS[3]])
def test_verifying_leaves_the_random_state_alone(op, checks, device, randn):
    def states():
        return torch.get_rng_state().tolist(), torch.rand(4, device=device).tolist()

    args = arguments(op, randn, 2, 512)
    torch.manual_seed(1)
    expected = states()
    torch.manual_seed(1)
    with torch.device(device):  # probes are made on the CPU whatever the default
        assert_fused(op, *args)
    assert checks
    assert states() == expected


def test_probes_are_made_outside_autocast(checks, randn):
    with torch.autocast("cpu", torch.bfloat16), pf.mode("auto", strict=True):
        pf.packed_swiglu(randn(4, 64).half())
    assert "silu_mul" in checks


def test_out_of_memory_is_no_verdict(failing, checks, randn):
    failing(torch.OutOfMemoryError(), times=3)
    args = arguments(pf.gated_residual, randn, 4, 64)
    for _ in range(7):
        assert_eager(pf.gated_residual, *args, because="too little free memory")
    assert len(checks) == 3  # with growing pauses between the attempts
    assert_fused(pf.gated_residual, *args)


def test_a_kernel_that_cannot_launch_is_retired(failing, randn):
    failing(RuntimeError("ptxas failed"), times=1)
    args = arguments(pf.gated_residual, randn, 4, 64)
    with pytest.warns(RuntimeWarning, match="ptxas failed"):
        assert_eager(pf.gated_residual, *args, because="failed to run")
    assert_eager(pf.gated_residual, *(each[:2] for each in args), because="failed to run")


def test_a_missing_compiler_warns_once_for_all_ops(failing, checks, randn):
    failing(FileNotFoundError(2, "No such file or directory", "/nonexistent"), times=99)
    with pytest.warns(RuntimeWarning, match="point CC at one") as caught:
        assert_eager(pf.swiglu, randn(4, 64), randn(4, 64), because="C compiler")
    for op in OPS:
        assert_eager(op, *arguments(op, randn, 2, 64), because="C compiler")
    assert (len(caught), len(checks)) == (1, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("broken", ["compiler", "cache"])
def test_really_without_a_compiler_or_a_cache(broken, device, tmp_path):
    program = f"""
import torch, warnings, portable_fusions as pf
x = torch.randn(4, 64, device="{device}")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert torch.equal(pf.swiglu(x, x), torch.nn.functional.silu(x) * x)
    assert torch.equal(pf.gated_residual(x, x, x), x + x * x)
print(*(warning.message for warning in caught), sep="\\n")
"""
    home = tmp_path / "home"
    home.touch()  # so that not even root can write below it
    variables = {
        "compiler": {"CC": "/nonexistent", "TRITON_CACHE_DIR": str(tmp_path)},
        "cache": {"HOME": str(home), "TRITON_CACHE_DIR": str(home / ".triton")},
    }
    output = python("-c", program, **variables[broken])
    assert output.count("needs a C compiler") == output.count("set TRITON_CACHE_DIR") == 1


@pytest.mark.gpu
def test_really_short_of_memory(device, checks, randn):
    """There is room for eager's two tensors, but not for the probes."""
    module, (gate, up) = torch.get_device_module(device), randn(2, 16, 256)
    expected, room, filling = EAGER[pf.swiglu](gate, up), [gate.clone(), up.clone()], []
    module.empty_cache()
    share = module.memory_reserved(device) / module.mem_get_info(device)[1]
    module.set_per_process_memory_fraction(share, device)
    for size in (2**24, 2**20 + 512, 2**16):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                filling.append(torch.empty(size, dtype=torch.uint8, device=device))
    room.clear()
    try:
        with calls() as made:
            result = pf.swiglu(gate, up)
    finally:
        module.set_per_process_memory_fraction(1.0, device)
    assert_identical(result, expected)
    assert made == [(None, "too little free memory to verify the kernel")]
    assert_fused(pf.swiglu, gate, up)


@pytest.mark.usefixtures("unprobed")
def test_eight_threads_share_one_check_but_not_a_mode(checks, randn):
    x, results, start = randn(4, 64), {}, threading.Barrier(8)

    def work(index):
        with pf.mode("off" if index == 0 else "auto"):
            start.wait()
            results[index] = pf.packed_swiglu(x)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(8)]
    with calls() as made:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert checks == ["silu in bfloat16", "silu_mul", "silu_mul"]  # alone, on probes, and live
    assert sum(kernel is not None for kernel, _ in made) == 7
    for index in range(8):
        assert_identical(results[index], EAGER[pf.packed_swiglu](x))


@pytest.mark.usefixtures("unprobed")
def test_nothing_is_checked_or_decided_during_capture(checks, monkeypatch, randn):
    known, new = randn(4, 64), randn(4, 64).half()
    pf.packed_swiglu(known)
    checks.clear()
    with monkeypatch.context() as capture:
        capture.setattr(devices.Device, "is_capturing", lambda self: True)
        capture.setattr(launcher, "check_toolchain", None)
        assert_fused(pf.packed_swiglu, known)
        assert_fused(pf.packed_swiglu, known[:3])
        assert_eager(pf.packed_swiglu, new, because="graph capture")
    assert checks == []
    assert_fused(pf.packed_swiglu, known[:3])
    assert_fused(pf.packed_swiglu, new)


@pytest.mark.usefixtures("replaying")
@pytest.mark.parametrize("op", OPS)
def test_a_warm_up_serves_a_capture_at_another_length(op, device, randn):
    if device.type == "xpu":
        pytest.skip("needs CUDA or HIP graphs")
    op(*arguments(op, randn, 2, 9, 512))
    args = arguments(op, randn, 2, 13, 512)
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else graphs.Graph()
    with calls() as made, torch.cuda.graph(graph) if device.type == "cuda" else graph.capturing():
        result = op(*args)
    assert [kernel for kernel, _ in made] == [KERNELS[op]]
    for arg in args:
        arg.copy_(randn(*arg.shape))
    graph.replay()
    assert_identical(result, EAGER[op](*args))
    assert device.type != "cpu" or len(graph.steps) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("verified", [False, True])
def test_real_capture_replays_on_new_data(op, verified, checks, device, randn):
    if device.type != "cuda":
        pytest.skip("needs CUDA or HIP graphs")
    if verified:
        op(*arguments(op, randn, 2, 9, 512))
    checks.clear()
    args, graph = arguments(op, randn, 2, 9, 512), torch.cuda.CUDAGraph()
    with calls() as made, torch.cuda.graph(graph):
        result = op(*args)
    [(kernel, _)] = made
    assert (kernel is not None, checks) == (verified, [])
    for arg in args:
        arg.copy_(randn(*arg.shape))
    graph.replay()
    assert_identical(result, EAGER[op](*args))
    assert_fused(op, *args)
