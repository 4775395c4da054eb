import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions import ops
from portable_fusions.cli.workloads.cases import BY_NAME
from portable_fusions.runtime import obstacles
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.handwritten import Projections
from portable_fusions.verify import products, timing
from portable_fusions.verify.timing import measure_speedup
from tests.support import simulation
from tests.support.checks import (
    EAGER,
    assert_eager,
    assert_fused,
    assert_identical,
    calls,
    run,
    thorough,
)
from tests.support.passes import assert_partly_fused, made_by

QKV = BY_NAME["linear_qkv"]


def assert_after_blas(*args, because):
    """The BLAS did the projections, and a kernel the rest."""
    assert_partly_fused(made_by(pf.linear_swiglu, *args), because)


@pytest.fixture
def operands(randn):
    def make(rows, columns, depth):
        weights = (randn(columns, depth) * depth**-0.5 for _ in "gu")
        return randn(rows, depth), *weights

    return make


@pytest.fixture
def blas_span(device, checks, monkeypatch):
    """Call it to make the simulated BLAS sum K in slices of this length."""
    if device.type != "cpu":
        pytest.skip("needs the simulated BLAS")
    return functools.partial(monkeypatch.setattr, simulation.blas, "span")


@pytest.fixture
def unmatched(device, cuda_order, request):
    """The sizes of a product whose order no kernel has."""
    if device.type != "cpu":
        return 1, 1001, 1024  # cuBLAS takes a matrix-vector kernel
    request.getfixturevalue("blas_span")(40)
    return 1, 72, 256


@pytest.mark.parametrize("dtype", [torch.bfloat16, *thorough(torch.float16)], ids=str)
@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 128, 64), *thorough((5, 40, 328), (16, 1032, 512))]
)
@pytest.mark.usefixtures("cuda_order")
def test_takes_one_launch(rows, columns, depth, operands):
    assert_fused(pf.linear_swiglu, *operands(rows, columns, depth), kernel="one_launch")


def projected(*operands):
    with calls() as made:
        results = run(QKV, *operands)
    for result, weight in zip(results, operands[1:], strict=True):
        assert_identical(result, F.linear(operands[0], weight))
    return made[0] if made else None


@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_queries_keys_and_values_of_three_widths_take_one_launch(randn):
    weights = (randn(columns, 128) for columns in (200, 40, 72))
    assert projected(randn(2, 1, 128), *weights)[0] == "linear_qkv.one_launch"


@pytest.mark.thorough
def test_each_of_three_products_is_sliced_as_the_blas_slices_it(blas_span, randn):
    blas_span(lambda columns: 256 if columns > 32 else 128)
    kernel, reason = projected(randn(2, 256), randn(64, 256), *randn(2, 32, 256))
    assert (kernel, "in 1 and 2 slices" in reason) == ("linear_qkv.one_launch", True)


@pytest.mark.thorough
def test_three_products_in_an_unknown_order_run_eager_or_approximately(unmatched, operands):
    x, first, second = operands(*unmatched)
    args = x, first, second, second[:64].clone()
    assert projected(*args) is None  # they are eager's own step, and no fallback
    assert QKV.decision(args) == pf.Decision(None, products.NO_MIRROR)
    with pf.mode("approximate"):
        assert 0 < QKV.decision(args).error < 2**-7


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 7, 5), (2, 33, 130), (16, 9, 257)], ids=str)
@pytest.mark.usefixtures("unprobed")
def test_any_n_and_k(sizes, operands):
    assert_fused(pf.linear_swiglu, *operands(*sizes))


@pytest.mark.parametrize("outer", [(), (2, 2, 2), *thorough(((1, 1),), ((4, 1),))], ids=str)
@pytest.mark.usefixtures("unprobed")
def test_any_outer_axes(outer, operands, randn):
    assert_fused(pf.linear_swiglu, randn(*outer, 64), *operands(1, 128, 64)[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "weight",
    [(6912, 1536), (14336, 4096), (3072, 1024), (1024, 4096), (3584, 4096), (512, 8192)],
    ids=str,
)
def test_real_shapes_at_every_row_count(weight, operands, device):
    x, *weights = operands(16, *weight)
    kernel = "one_launch" if devices.of(device).architecture == "sm90" else None
    for rows in range(1, 17):
        assert_fused(pf.linear_swiglu, x[:rows], *weights, kernel=kernel)


@pytest.mark.parametrize(("span", "slices"), [(192, 2), (128, 3), (64, 6)])
@pytest.mark.thorough
def test_mirrors_a_blas_that_splits_k(span, slices, blas_span, operands):
    blas_span(span)
    reason = assert_fused(pf.linear_swiglu, *operands(2, 40, 360), kernel="one_launch")
    assert f"in {slices} slices" in reason


def test_an_unmatched_order_leaves_the_projections_to_the_blas(unmatched, operands):
    assert_after_blas(*operands(*unmatched), because="cannot mirror")


def test_a_few_results_do_not_pass_for_a_match(operands):
    assert_after_blas(*operands(1, 2, 384), because="cannot show")


@pytest.mark.thorough
def test_zero_weights_do_not_pass_for_a_match(unmatched, operands):
    x, gate, up = operands(*unmatched)
    assert_after_blas(x, gate * 0, up * 0, because="cannot mirror")


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_approximate_takes_another_order_within_its_bound(unmatched, operands, dtype):
    args = operands(*unmatched)
    with pf.mode("approximate"):
        decision, result = pf.explain(pf.linear_swiglu, *args), pf.linear_swiglu(*args)
    x, gate, up = (tensor.double() for tensor in args)
    exact = F.silu(x @ gate.T) * (x @ up.T)
    assert (result - exact).norm() / exact.norm() <= decision.error * 1.001
    assert decision.kernel == "linear_swiglu.one_launch"
    assert 0 < decision.error <= 2 * torch.finfo(dtype).eps
    assert decision.error in [call["error"] for call in pf.report().to_dict()["calls"]]
    assert f"approximate: error {decision.error:.1e} against fp64" in str(pf.report())
    assert_after_blas(*args, because="cannot mirror")


@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_approximate_stays_exact_where_it_can(operands):
    with pf.mode("approximate"):
        assert_fused(pf.linear_swiglu, *operands(2, 128, 64), kernel="one_launch")
        assert pf.explain(pf.linear_swiglu, *operands(2, 128, 64)).error is None


@pytest.mark.usefixtures("cuda_order")
def test_approximate_retires_a_kernel_beyond_the_bound(operands, checks):
    other = Fused("other", lambda gate, up: F.silu(gate) * up * 0.9375, ["silu"])
    op = Projections("linear_other", other, "silu")  # whose kernel knows nothing of the factor
    args = operands(2, 128, 64)
    with pf.mode("approximate"), pytest.warns(RuntimeWarning) as warned:
        assert_identical(op(args), op.function(*args))
    assert "one_launch is retired: it has an error of" in str(warned[0].message)


@pytest.mark.thorough
def test_a_call_site_follows_the_mode(unmatched, operands):
    site, args = ops.LINEAR_SWIGLU.fused.at_another_site(), operands(*unmatched)
    for name in ["approximate", "approximate", "auto", "auto"] * 2:
        with pf.mode(name), calls() as made:
            site(args)
        [(kernel, reason)] = made
        assert kernel is not None, reason
        assert (kernel == "linear_swiglu.one_launch") == (name == "approximate")


@pytest.mark.parametrize("name", ["auto", "approximate"])
@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_a_slower_kernel_is_refused_and_timed_once(name, operands, checks, monkeypatch):
    timed = []
    monkeypatch.setattr(timing, "measure_speedup", lambda *args: timed.append(1) or 0.9)
    for _ in range(2):
        obstacles.forget()
        with pf.mode(name):
            assert_after_blas(*operands(2, 128, 64), because="0.90x eager's speed")
    assert len(timed) == 1


def test_the_speedup_leaves_out_the_gaps_between_eagers_kernels(monkeypatch):
    clock, cpu = [0.0], devices.of(torch.device("cpu"))
    monkeypatch.setattr(devices.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(timing, "_CACHE_BYTES", 64)
    eager, fused = (lambda step=step: clock.insert(0, clock[0] + step) for step in (35e-6, 20e-6))
    assert measure_speedup(cpu, eager, fused) == pytest.approx(1.5)


@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_a_device_that_gives_no_timing_is_asked_again(operands, checks, monkeypatch, device):
    args = operands(2, 64, 64)
    event = mock.Mock(elapsed_time=mock.Mock(side_effect=RuntimeError("PROFILING_INFO")))
    with monkeypatch.context() as failing:
        failing.setattr(timing, "measure_speedup", measure_speedup)
        failing.setattr(timing, "_CACHE_BYTES", 64)
        failing.setattr(timing, "_ROUNDS", 1)
        failing.setattr(devices.Device, "record_event", lambda self: event)
        assert_after_blas(*args, because="gave no timing (PROFILING_INFO)")
    assert_fused(pf.linear_swiglu, *args, kernel="one_launch")


@pytest.mark.usefixtures("unprobed")
def test_nothing_is_timed_or_checked_during_capture(operands, checks, monkeypatch):
    args = operands(2, 128, 64)
    with monkeypatch.context() as capturing:
        capturing.setattr(devices.Device, "is_capturing", lambda self: True)
        capturing.delattr(timing, "measure_speedup")
        assert_eager(pf.linear_swiglu, *args, because="graph capture")
    assert checks == []
    assert_fused(pf.linear_swiglu, *args, kernel="one_launch")


@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_another_row_count_or_blas_setting_is_verified_anew(operands, checks):
    for rows in (1, 1, 2):
        assert_fused(pf.linear_swiglu, *operands(rows, 128, 64))
    assert len(checks) == 2
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    try:
        assert_fused(pf.linear_swiglu, *operands(2, 128, 64))
    finally:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    assert len(checks) == 3


def test_other_layouts_leave_the_projections_to_the_blas(operands, randn):
    x, gate, up = operands(2, 128, 64)
    for args in [
        (randn(2, 128)[:, :64], gate, up),
        (randn(129)[1:].view(2, 64), gate, up),
        (x, gate.T.contiguous().T, up),
    ]:
        assert_after_blas(*args, because="strided, or not aligned")


@pytest.mark.usefixtures("unprobed")
def test_other_inputs_leave_the_projections_to_the_blas(operands, device):
    x, gate, up = operands(17, 16, 32)
    assert_after_blas(x, gate, up, because="more than 16 rows")
    assert_after_blas(x[:2], gate, up[:1], because="one shape")
    assert_after_blas(x[:2].float(), gate.float(), up.float(), because="bfloat16 or float16")
    with torch.autocast(device.type, torch.float16):
        assert_after_blas(x[:2], gate, up, because="autocast")


def test_empty_inputs_and_gradients_run_eager(operands):
    x, gate, up = operands(2, 16, 32)
    assert_eager(pf.linear_swiglu, x[:0], gate, up, because="empty")
    assert assert_eager(pf.linear_swiglu, x, gate.requires_grad_(), up, because="gradients").grad_fn


def test_bad_arguments_get_eagers_errors(operands):
    x, gate, up = operands(2, 16, 32)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pf.linear_swiglu(x[:, :8], gate, up)
    with pytest.raises(TypeError, match="must be Tensor"):
        pf.linear_swiglu(x, None, up)


def test_under_torch_compile_it_is_its_expression(operands):
    args = operands(2, 16, 32)
    compiled = torch.compile(pf.linear_swiglu, backend="eager", fullgraph=True)
    assert_identical(compiled(*args), F.silu(F.linear(*args[:2])) * F.linear(args[0], args[2]))


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_order")
def test_a_replayed_chain_reads_what_the_kernel_before_it_wrote(operands, device):
    x, gate, up = operands(8, 1024, 1024)

    def chain(op):
        y = x
        for _ in range(20):
            y = F.normalize(op(op(y, gate, up), up, gate), dim=-1) * 32
        return y

    results = []
    chain(pf.linear_swiglu)
    with calls() as made:
        replay = devices.of(device).replayable(lambda: results.append(chain(pf.linear_swiglu)))
    assert {kernel for kernel, _ in made} == {"linear_swiglu.one_launch"}
    for _ in range(10):
        x.copy_(x.roll(1))
        replay()
        assert_identical(results[-1], chain(EAGER[pf.linear_swiglu]))
