"""Modes, reasons, and everything that must send a call to eager."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import portable_fusions as pf
from portable_fusions import costs, ops
from portable_fusions.runtime import fused, ledger
from tests.support.checks import (
    EAGER,
    OPS,
    arguments,
    assert_eager,
    assert_fused,
    assert_identical,
    assert_same_bits,
    calls,
)
from tests.support.processes import python

every_op = pytest.mark.parametrize("op", OPS)


@pytest.fixture
def randn(randn, unprobed):
    return randn


def test_modes_nest_and_are_restored_after_an_error(randn):
    x = randn(4, 64)
    with pf.mode("off"):
        assert_eager(pf.packed_swiglu, x, because="mode is off")
        with pf.mode("approximate"):
            assert_fused(pf.packed_swiglu, x)
    with pytest.raises(KeyError), pf.mode("off"):
        raise KeyError
    assert_fused(pf.packed_swiglu, x)


def test_unknown_mode_names_the_valid_ones():
    with pytest.raises(ValueError, match="off, auto, approximate"):
        pf.mode("fast")


def test_a_mode_without_a_with_block_says_that_it_has_no_effect():
    with pytest.warns(RuntimeWarning, match=r"no effect: write `with pf.mode\('off'\):`"):
        pf.mode("off")


def test_a_mode_decorates_a_function(randn):
    x, check = randn(4, 64), pf.mode("off")(assert_eager)
    for _ in range(2):
        check(pf.packed_swiglu, x, because="mode is off")
    assert_fused(pf.packed_swiglu, x)


def test_the_environment_sets_the_default_mode():
    program = "import torch, portable_fusions as pf; print(pf.explain('swiglu', *torch.ones(2, 4)))"
    assert "the mode is off" in python("-c", program, PORTABLE_FUSIONS="off")


def test_strict_raises_instead_of_running_eager(randn):
    x, out = randn(4, 64).double(), randn(4, 32).double()
    before = out.clone()
    with pf.mode("auto", strict=True), pytest.raises(pf.FallbackError, match="float64"):
        pf.packed_swiglu(x, out=out)
    assert_same_bits(out, before)


def test_explain_answers_without_counting_or_writing(randn, checks):
    x, out = randn(4, 64), randn(4, 32)
    before = out.clone()
    with calls() as made:
        assert pf.explain(pf.packed_swiglu, x, out=out).kernel == "silu_mul"
        assert pf.explain("layer_norm_modulate", x, shift=x, scale=x, eps=1e-5).kernel
        decision = pf.explain(pf.gated_residual, x, 0.5, x)
    assert decision == pf.Decision(None, "a float is not a plain tensor")
    assert (made, decision.source) == ([], None)
    assert {"silu_mul", "layer_norm_add_mul"} <= set(checks)
    assert_same_bits(out, before)
    with pytest.raises(ValueError, match="valid ops: swiglu, packed_swiglu"):
        pf.explain(torch.add, x, x)


def test_report_is_text_and_json(randn):
    pf.packed_swiglu(randn(4, 64))
    pf.packed_swiglu(randn(4, 64).double())
    text, data = str(pf.report()), json.loads(json.dumps(pf.report().to_dict()))
    assert "packed_swiglu: fused by silu_mul" in text
    assert "packed_swiglu: eager (silu: no kernel for float64" in text
    assert data["fused"] + data["eager"] == sum(call["count"] for call in data["calls"])


@every_op
@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_devices_without_kernels_run_eager(op, name):
    args = arguments(op, lambda *shape: torch.ones(shape, device=name), 2, 8)
    assert f"no kernels for {name}" in pf.explain(op, *args).reason
    assert op(*args).shape == (2, 8)


@every_op
@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_gradients_are_eagers(op, randn):
    args = [arg.requires_grad_() for arg in arguments(op, randn, 3, 512)]
    with torch.no_grad():
        assert_fused(op, *args)
    result = assert_eager(op, *args, because="gradients")
    expected = torch.autograd.grad(EAGER[op](*args).sum(), args)
    for ours, eagers in zip(torch.autograd.grad(result.sum(), args), expected, strict=True):
        assert_same_bits(ours, eagers)


@every_op
def test_inference_mode_and_parameters_are_fused(op, randn):
    args = [torch.nn.Parameter(arg) for arg in arguments(op, randn, 3, 512)]
    with torch.inference_mode():
        assert_fused(op, *args)


@every_op
def test_autocast(op, device, randn):
    args = arguments(op, randn, 3, 512)
    assert_fused(op, *args)
    with torch.autocast(device.type, torch.bfloat16):
        assert_fused(op, *args)


@every_op
def test_operands_of_different_dtypes_are_fused(op, randn):
    *others, last = arguments(op, randn, 3, 512)
    assert_fused(op, *others, last.float())
    assert_fused(op, *others, last.half())


def test_a_subclass_is_kept(randn):
    class Tagged(torch.Tensor):
        pass

    x = randn(4, 64).as_subclass(Tagged)
    assert type(assert_eager(pf.packed_swiglu, x, because="Tagged")) is Tagged


def test_a_number_may_stand_for_a_tensor(randn):
    assert_eager(pf.gated_residual, randn(4, 8), 0.5, randn(4, 8), because="not a plain tensor")


def test_a_lazily_negated_view(randn):
    x = randn(4, 64)
    assert_fused(pf.packed_swiglu, x)
    assert_eager(pf.packed_swiglu, torch._neg_view(x), because="negated")


@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
def test_whatever_watches_torch_sees_the_eager_ops(randn):
    x, eager = randn(4, 64), EAGER[pf.packed_swiglu]
    assert_fused(pf.packed_swiglu, x)
    with FlopCounterMode(display=False):
        assert "TorchDispatchMode" in pf.explain(pf.packed_swiglu, x).reason
    with torch.overrides.BaseTorchFunctionMode():
        assert "TorchFunctionMode" in pf.explain(pf.packed_swiglu, x).reason
    assert_same_bits(torch.vmap(pf.packed_swiglu)(x), eager(x))
    with torch.autograd.forward_ad.dual_level():
        dual = pf.packed_swiglu(torch.autograd.forward_ad.make_dual(x, x))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent is not None


@every_op
def test_under_torch_compile_an_op_is_its_expression(op, randn):
    args, graphs = arguments(op, randn, 3, 512), []
    compiled = torch.compile(op, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)
    with calls() as made:
        assert_identical(compiled(*args), EAGER[op](*args))
    assert (made, len(graphs)) == ([], 1)
    assert "portable_fusions" not in graphs[0].code


def test_out_under_torch_compile(randn):
    x, buffer = randn(4, 64), randn(4, 64)
    torch.compile(
        lambda: pf.packed_swiglu(x, out=buffer[:, 32:]), backend="eager", fullgraph=True
    )()
    assert_same_bits(buffer[:, 32:], EAGER[pf.packed_swiglu](x))


def test_a_mode_inside_torch_compile_breaks_no_graph(randn):
    def function(x):
        with pf.mode("auto", strict=True):
            return pf.packed_swiglu(x)

    x = randn(4, 64)
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert_identical(compiled(x), EAGER[pf.packed_swiglu](x))


def test_threads_lose_no_count(monkeypatch):
    monkeypatch.setattr(costs, "process", costs.Account())
    keys, interval = range(20_000), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: ledger.count(*keys), range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert set(costs.process.calls.values()) == {8}


def test_plans_are_bounded(monkeypatch, randn):
    monkeypatch.setattr(fused, "_MOST_SHAPES", 4)
    for tokens in range(1, 12):
        assert_fused(pf.packed_swiglu, randn(tokens, 64))
    assert len(ops.PACKED_SWIGLU.fused._kept) <= 4
