"""The gate rejects wrong kernels, checks each signature once, and disturbs nothing."""

import contextlib
import dataclasses
import threading

import pytest
import torch

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.kernels import launcher
from tests.support.checks import (
    DTYPES,
    EAGER,
    OPS,
    arguments,
    assert_eager,
    assert_fused,
    assert_identical,
    calls,
)
from tests.support.processes import python

pytest.importorskip("triton")

from portable_fusions.kernels import layer_norm
from portable_fusions.kernels.common import Tuning
from portable_fusions.kernels.orders import NormOrder
from tests.support import planted


def test_the_planted_kernel_passes_without_its_fault(use_ladders, randn):
    use_ladders(gated_residual=(planted.gated_residual("none"),))
    assert_fused(pf.gated_residual, *arguments(pf.gated_residual, randn, 4, 64), kernel="planted")


@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        *((fault, dtype) for fault in ("lost NaN", "lost -0") for dtype in DTYPES),
        ("missing rounding", torch.bfloat16),
        ("missing rounding", torch.float16),
        ("flushed subnormals", torch.bfloat16),
        ("unwritten tail", torch.bfloat16),
        ("flattened out", torch.bfloat16),
    ],
    ids=str,
)
def test_probes_retire_a_wrong_kernel_for_good(fault, use_ladders, checks, randn):
    use_ladders(gated_residual=(planted.gated_residual(fault),))
    ones = torch.ones_like(randn(4, 64))  # data on which most of these faults do not show
    with pytest.warns(RuntimeWarning, match="differs from eager in .* probe outputs") as caught:
        assert_eager(pf.gated_residual, ones, ones, ones, because="retired")
    assert len(caught) == 1
    assert_eager(pf.gated_residual, ones[:2], ones[:2], ones[:2], because="retired")
    assert len(checks) == 1


def test_the_first_live_call_is_checked_too(use_ladders, randn):
    use_ladders(gated_residual=(planted.gated_residual("only on live data"),))
    x, gate, update = arguments(pf.gated_residual, randn, 4, 64)
    x[2, 5], gate[0, 5] = 12288.0, 7.0
    with pytest.warns(RuntimeWarning, match="1 of 256 live outputs"):
        assert_eager(pf.gated_residual, x, gate, update, because="retired")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("threads", "lanes"), [(64, 32), (128, 64)])
@pytest.mark.usefixtures("cuda_order")
def test_another_summation_order_gives_way_to_two_passes(
    threads, lanes, use_ladders, default_backend, randn
):
    wrong = layer_norm.one_pass(
        "layer_norm_modulate", Tuning(8, 4, rows=8), NormOrder(threads, lanes)
    )
    use_ladders(layer_norm_modulate=(wrong, default_backend.ladders["layer_norm_modulate"][-1]))
    args = arguments(pf.layer_norm_modulate, randn, 1, 1024)
    with pytest.warns(RuntimeWarning, match="one_pass is retired .* probe"):
        assert_fused(pf.layer_norm_modulate, *args, kernel="two_pass")


@pytest.mark.parametrize("op", OPS)
def test_new_lengths_and_batches_are_not_checked_again(op, checks, randn, device):
    others = [] if device.type == "cpu" else [(1, tokens) for tokens in range(1, 301)]
    for batch, tokens in [(1, 1), (1, 16), (2, 17), (3, 300), *others]:
        assert_fused(op, *arguments(op, randn, batch, tokens, 512))
    assert len(checks) == 1


def test_another_dtype_or_alignment_is_a_new_signature(checks, randn):
    x = randn(4, 65)
    for each in (x[:, :64].contiguous(), x[:, :64].half(), x[:, :64]):
        assert_fused(pf.packed_swiglu, each)
    assert len(set(checks)) == 3


@pytest.mark.parametrize("op", OPS)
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
    assert len(checks) == 1


def failing(kernel, error, times):
    """The kernel, but its first launches raise."""
    errors = [error] * times

    def prepare(tensors, scalars):
        if errors:
            raise errors.pop()
        return tensors, scalars

    return dataclasses.replace(
        kernel, plan=lambda call: dataclasses.replace(kernel.plan(call), prepare=prepare)
    )


def test_out_of_memory_is_no_verdict(use_ladders, default_backend, checks, randn):
    kernel = default_backend.ladders["packed_swiglu"][-1]
    use_ladders(packed_swiglu=(failing(kernel, torch.OutOfMemoryError(), times=3),))
    x = randn(4, 64)
    for _ in range(7):
        assert_eager(pf.packed_swiglu, x, because="too little free memory")
    assert len(checks) == 3  # with growing pauses between the attempts
    assert_fused(pf.packed_swiglu, x)


def test_a_kernel_that_cannot_launch_is_retired(use_ladders, default_backend, randn):
    kernel = default_backend.ladders["packed_swiglu"][-1]
    use_ladders(packed_swiglu=(failing(kernel, RuntimeError("ptxas failed"), times=1),))
    with pytest.warns(RuntimeWarning, match="ptxas failed"):
        assert_eager(pf.packed_swiglu, randn(4, 64), because="failed to run")


def test_a_missing_compiler_warns_once_for_all_ops(checks, monkeypatch, randn):
    from portable_fusions.kernels import pointwise

    def no_compiler(*args, **kwargs):
        raise FileNotFoundError(2, "No such file or directory", "/nonexistent")

    monkeypatch.setattr(pointwise.glu, "warmup", no_compiler, raising=False)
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
    assert made == [(None, "too little free memory to verify the kernel: it is retried later")]
    assert_fused(pf.swiglu, gate, up)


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
    assert (len(checks), sum(kernel is not None for kernel, _ in made)) == (1, 7)
    for index in range(8):
        assert_identical(results[index], EAGER[pf.packed_swiglu](x))


def test_nothing_is_checked_or_decided_during_capture(checks, monkeypatch, randn):
    known, new = randn(4, 64), randn(4, 64).half()
    pf.packed_swiglu(known)
    with monkeypatch.context() as capture:
        capture.setattr(devices.Device, "is_capturing", lambda self: True)
        capture.setattr(launcher, "check_toolchain", None)
        assert_fused(pf.packed_swiglu, known[:3])
        assert_eager(pf.packed_swiglu, new, because="graph capture")
    assert len(checks) == 1
    assert_fused(pf.packed_swiglu, new)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("verified", [False, True])
def test_real_capture_replays_on_new_data(op, verified, checks, device, randn):
    if device.type != "cuda":
        pytest.skip("needs CUDA or HIP graphs")
    if verified:
        op(*arguments(op, randn, 1, 3, 512))  # the same signature, at another length
    args, graph = arguments(op, randn, 2, 9, 512), torch.cuda.CUDAGraph()
    with calls() as made, torch.cuda.graph(graph):
        result = op(*args)
    [(kernel, _)] = made
    assert (kernel is not None, len(checks)) == (verified, verified)
    for arg in args:
        arg.copy_(randn(*arg.shape))
    graph.replay()
    assert_identical(result, EAGER[op](*args))
    assert_fused(op, *args)
