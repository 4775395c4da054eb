"""Each vendor's registry at work, on whichever device the suite has."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import portable_fusions as pf
from portable_fusions import compat, dispatch, gate
from portable_fusions.cli import main, verify
from portable_fusions.ops import OPS as ALL_OPS
from portable_fusions.ops import layer_norm, probes, rms_norm, rope
from tests.support import registries, simulation
from tests.support.checks import DTYPES, OPS, arguments, assert_fused
from tests.support.eager.rocm import Rocm
from tests.support.eager.xpu import Xpu
from tests.support.simulation import hardware_reciprocal

pytest.importorskip("triton")

from portable_fusions.backends import ladders
from portable_fusions.kernels.common import Tuning

VENDORS = ["cuda", "rocm", "xpu"]


@pytest.fixture
def eager_is(device, checks, monkeypatch):
    """Call it with a model, to give the simulated eager that vendor's order."""
    if device.type != "cpu":
        pytest.skip("a real GPU has its own order")
    return lambda model: monkeypatch.setattr(simulation.gpu, "model", model)


@pytest.mark.parametrize("vendor", VENDORS)
def test_every_op_has_a_kernel_under_every_release(vendor):
    for minor in range(8, 17):
        built = ladders.build(registries.profile(vendor, release=(2, minor)))
        assert set(built) == {op.name for op in ALL_OPS}
        names = [kernel.name for ladder in built.values() for kernel in ladder]
        assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("vendor", "dtype", "model"),
    [
        ("rocm", torch.float16, Rocm(64, hardware_reciprocal, fused_squares=False)),
        ("xpu", torch.bfloat16, Xpu(hardware_reciprocal)),
    ],
    ids=["rocm", "xpu"],
)
def test_every_ops_top_rung_passes_the_gate(vendor, model, eager_is, use_registry, randn):
    eager_is(model)
    built = use_registry(vendor, release=(2, 14))
    for op in ALL_OPS:
        if compat.HAS_FUSED_RMS_NORM or not op.name.startswith("rms_norm"):
            decision = dispatch.choose(op, *op.example(randn, 16, 256), None).decision
            assert decision.kernel == built[op.name][0].name, decision.reason


@pytest.mark.parametrize("op", OPS[:3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vendor", VENDORS[1:])
@pytest.mark.usefixtures("cuda_order")
def test_guarded_rounding_passes_the_gate(vendor, op, use_registry, randn):
    use_registry(vendor)
    assert_fused(op, *arguments(op, randn, 2, 5, 512))


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_intels_guard_keeps_the_bits_under_a_compiler_that_always_contracts(
    use_ladders, checks, monkeypatch, randn
):
    def decision(op, guard):
        use_ladders(**ladders.build(dataclasses.replace(own, tuning=Tuning(128, 4, guard=guard))))
        return dispatch.choose(op, *op.example(randn, 16, 1152), None).decision

    own, options = registries.profile("cuda"), Tuning.options
    monkeypatch.setattr(Tuning, "options", lambda *a: {**options(*a), "enable_fp_fusion": True})
    for op in ALL_OPS:
        assert op.uses_blas or decision(op, "bits").reason == gate.VERIFIED, op.name
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        assert decision(rope.ROPE, "none").kernel is None


@pytest.mark.parametrize(
    ("vendor", "architecture", "model", "chosen"),
    [
        ("rocm", "gfx942", Rocm(64), "ieee_rcp"),
        ("rocm", "gfx90a", Rocm(64, hardware_reciprocal), "hardware_rcp"),
        ("rocm", "gfx1201", Rocm(32), "ieee_rcp"),
        ("xpu", "bmg", Xpu(version=(2, 11)), "ieee_rcp"),
    ],
)
def test_the_gate_finds_the_candidate_without_a_warning(
    vendor, architecture, model, chosen, eager_is, use_registry, randn
):
    eager_is(model)
    use_registry(vendor, architecture, (2, 13))
    args = arguments(pf.layer_norm_modulate, randn, 3, 1156)
    reason = assert_fused(pf.layer_norm_modulate, *args, kernel=f"one_pass:{chosen}")
    assert "lacks eager's bits" in reason


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize(("vendor", "architecture"), [("rocm", "gfx1100"), ("xpu", "pvc")])
def test_a_foreign_order_gives_way_to_two_passes(vendor, architecture, use_registry, checks, randn):
    use_registry(vendor, architecture)
    args = arguments(pf.layer_norm_modulate, randn, 3, 1024)
    with pytest.warns(RuntimeWarning, match="differs from eager") as warned:
        assert_fused(pf.layer_norm_modulate, *args, kernel="two_pass")
    assert (len(warned), len(checks)) == (1, 3)


def unsettled(rows):
    return (Xpu() if len(rows) < 128 else Rocm(64)).mean(rows)


@pytest.mark.parametrize(
    ("vendor", "model", "width"),
    [("cuda", Xpu(version=(2, 9)), 1024), ("xpu", SimpleNamespace(mean=unsettled), 128)],
    ids=["differs at 16 rows", "differs at 128"],
)
def test_an_order_that_holds_for_only_some_row_counts_is_not_trusted(
    vendor, model, width, eager_is, use_registry, monkeypatch, randn
):
    monkeypatch.setattr(probes, "_MANY_ROWS", 256)
    eager_is(model)
    use_registry(vendor, release=(2, 9))
    with pytest.warns(RuntimeWarning, match="one_pass is retired .* probe"):
        plan = dispatch.choose(
            rms_norm.LLAMA_RMS_NORM, (randn(64, width), randn(width)), (1e-6,), None
        )
    assert plan.decision.kernel.endswith("two_pass")


def test_a_wrong_guess_at_intels_thread_count_costs_no_bits(eager_is, use_registry, randn):
    """Ten threads to a unit, not eight: eager is crowded from 81 rows on, not from 65."""
    eager_is(Xpu(hardware_reciprocal, hardware_threads=64 * 10))
    use_registry("xpu", release=(2, 14), execution_units=64)
    for rows in (20, 90, 200):
        args = arguments(pf.layer_norm_modulate, randn, rows, 1024)
        assert_fused(pf.layer_norm_modulate, *args, kernel="hardware_rcp")
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        assert_fused(pf.layer_norm_modulate, args[0][:70], *args[1:], kernel="two_pass")


@pytest.mark.parametrize(
    ("model", "status", "outcomes"),
    [
        (Rocm(32), 0, ["ieee_rcp has eager's bits", "identical", "identical"]),
        (Rocm(64), 1, ["differs from eager", "differs from eager", "identical"]),
    ],
)
def test_verify_needs_one_candidate_to_match(
    model, status, outcomes, eager_is, use_registry, monkeypatch, capsys
):
    eager_is(model)
    use_registry("rocm", "gfx1100")
    for name, value in {"OPS": [layer_norm.LAYER_NORM_MODULATE], "DTYPES": DTYPES[:1]}.items():
        monkeypatch.setattr(verify, name, value)
    monkeypatch.setattr(verify, "WIDTHS", (256,))
    monkeypatch.setattr(verify, "TOKENS", 3)
    assert main(["verify", "--device=cpu"]) == status
    rows = [line for line in capsys.readouterr().out.splitlines() if "bfloat16" in line]
    assert all(outcome in row for outcome, row in zip(outcomes, rows, strict=True))
