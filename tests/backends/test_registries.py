"""Each vendor's registry at work, on whichever device the suite has."""

import json
from types import SimpleNamespace

import pytest
import torch

import portable_fusions as pf
from portable_fusions.cli import main, verify
from portable_fusions.cli.workloads.cases import BY_NAME, CASES
from portable_fusions.compiler import grouping
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.reductions import Order
from portable_fusions.kernels import orders as order_types
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.runtime.handwritten import Append, Projections
from portable_fusions.verify import gate
from tests.support import registries, simulation
from tests.support.checks import DTYPES, OPS, arguments, assert_fused, thorough
from tests.support.eager.cuda import Backwards
from tests.support.eager.rocm import Rocm
from tests.support.eager.xpu import Xpu
from tests.support.simulation import hardware_reciprocal

pytest.importorskip("triton")

GENERATED = [case for case in CASES if not isinstance(case.fused, Append | Projections)]
ONE_PASS = "layer_norm_add_mul"
VENDORS = ["cuda", "rocm", "xpu"]


@pytest.fixture
def eager_is(device, checks, monkeypatch):
    """Call it with a model, to give the simulated eager that vendor's order."""
    if device.type != "cpu":
        pytest.skip("a real GPU has its own order")
    return lambda model: monkeypatch.setattr(simulation.gpu, "model", model)


@pytest.mark.parametrize("vendor", VENDORS)
def test_every_case_is_generated_whole_under_every_release(vendor, randn):
    releases = [registries.registry(vendor, release=(2, minor)) for minor in range(8, 17)]
    distinct = [each for i, each in enumerate(releases) if each not in releases[:i]]
    for case in GENERATED:
        program = case.fused.request(case.example(randn, 2, 256), case.numbers).program()
        for registry in distinct:
            [stage] = grouping.stages_of(program, Choices(registry))
            assert isinstance(stage, grouping.Group), (case.name, stage.reason)


@pytest.mark.parametrize(
    ("vendor", "dtype", "model"),
    [
        ("rocm", torch.float16, Rocm(64, hardware_reciprocal, fused_squares=False)),
        ("xpu", torch.bfloat16, Xpu(hardware_reciprocal)),
    ],
    ids=["rocm", "xpu"],
)
@pytest.mark.parametrize(
    "names",
    [
        ["rms_norm_rope", "gemma_rms_norm"],
        *thorough([*BY_NAME]),
    ],
    ids=["some", "all"],
)
def test_each_case_passes_the_gate_whole(vendor, model, names, eager_is, use_registry, randn):
    eager_is(model)
    use_registry(vendor, release=(2, 14))
    for case in map(BY_NAME.get, names):
        assert case.decision(case.example(randn, 16, 256)).reason.startswith(gate.VERIFIED), (
            case.name
        )


GUARDED = [(vendor, dtype, op) for vendor in VENDORS[1:] for dtype in DTYPES for op in OPS[:3]]


@pytest.mark.parametrize(
    ("vendor", "dtype", "op"),
    [
        *(each for each in GUARDED if each[-1] is pf.gated_residual),
        *thorough(*(each for each in GUARDED if each[-1] is not pf.gated_residual)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.usefixtures("cuda_order")
def test_guarded_rounding_passes_the_gate(vendor, op, use_registry, randn):
    use_registry(vendor)
    assert_fused(op, *arguments(op, randn, 2, 5, 512))


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_intels_guard_keeps_the_bits_under_a_compiler_that_always_contracts(
    change_registry, checks, monkeypatch, randn
):
    def decision(case, guard):
        change_registry(tuning=Tuning(128, 4, guard=guard))
        return case.decision(case.example(randn, 16, 1152))

    options = Tuning.options
    monkeypatch.setattr(Tuning, "options", lambda *a: {**options(*a), "enable_fp_fusion": True})
    for case in GENERATED:
        assert decision(case, "bits").reason == gate.VERIFIED, case.name
    with pytest.warns(RuntimeWarning, match="differs from eager"):
        assert decision(BY_NAME["rope"], "none").kernel is None


@pytest.mark.parametrize(
    ("vendor", "architecture", "model", "chosen"),
    [
        ("rocm", "gfx1201", Rocm(32), "ieee_rcp"),
        *thorough(
            ("rocm", "gfx942", Rocm(64), "ieee_rcp"),
            ("rocm", "gfx90a", Rocm(64, hardware_reciprocal), "hardware_rcp"),
            ("xpu", "bmg", Xpu(version=(2, 11)), "ieee_rcp"),
        ),
    ],
)
def test_the_gate_finds_the_candidate_without_a_warning(
    vendor, architecture, model, chosen, eager_is, use_registry, randn
):
    eager_is(model)
    orders = use_registry(vendor, architecture, (2, 13)).layer_norms
    args = arguments(pf.layer_norm_modulate, randn, 3, 1156)
    assert assert_fused(pf.layer_norm_modulate, *args, kernel=ONE_PASS) == gate.VERIFIED
    assert orders_with(gate.Rejection) == [orders[0].name]
    assert chosen in orders_with(int)


def orders_with(verdict):
    found = (key[1][-1] for key, its in gate._verdicts.items() if isinstance(its, verdict))
    orders = (each[-1] if type(each) is tuple else each for each in found if each)
    return [each.norm.name for each in orders if isinstance(each, Order)]


@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize(
    ("vendor", "architecture"), [("rocm", "gfx1100"), *thorough(("xpu", "pvc"))]
)
def test_a_foreign_order_gives_way_to_eagers(vendor, architecture, use_registry, checks, randn):
    use_registry(vendor, architecture)
    args = arguments(pf.layer_norm_modulate, randn, 3, 1024)
    assert_fused(pf.layer_norm_modulate, *args, kernel=ONE_PASS)
    assert len(orders_with(gate.Rejection)) == 1


def unsettled(rows, *how):
    return (Xpu() if len(rows) < 128 else Rocm(64)).reduce(rows, *how)


@pytest.mark.usefixtures("unsearched")
@pytest.mark.parametrize(
    ("vendor", "model", "width"),
    [("cuda", Xpu(version=(2, 9)), 1024), ("xpu", SimpleNamespace(reduce=unsettled), 128)],
    ids=["differs at 16 rows", "differs at 128"],
)
def test_an_order_that_holds_for_only_some_row_counts_is_not_trusted(
    vendor, model, width, eager_is, use_registry, randn
):
    eager_is(model)
    use_registry(vendor, release=(2, 9))
    with pytest.warns(RuntimeWarning, match="mean in float32 is retired"):
        decision = BY_NAME["llama_rms_norm"].decision((randn(64, width), randn(width)))
    assert decision.kernel == "pow, add_rsqrt_mul"


@pytest.mark.thorough
def test_a_wrong_guess_at_intels_thread_count_costs_nothing(eager_is, use_registry, randn):
    """Ten threads to a unit, not eight: eager is crowded from 81 rows on, not from 65."""
    eager_is(Xpu(hardware_reciprocal, hardware_threads=64 * 10))
    use_registry("xpu", release=(2, 14), execution_units=64)
    for rows in (20, 70, 90, 200):
        args = arguments(pf.layer_norm_modulate, randn, rows, 1024)
        assert_fused(pf.layer_norm_modulate, *args, kernel=ONE_PASS)


@pytest.mark.parametrize(
    ("model", "status", "outcome", "lanes"),
    [
        (Rocm(32), 0, "identical", []),
        (Rocm(64), 0, "identical", [64]),
        (Backwards(), 1, "follows no order", []),
    ],
)
def test_verify_lists_the_orders_that_the_registry_lacks(
    model, status, outcome, lanes, eager_is, use_registry, monkeypatch, capsys
):
    eager_is(model)
    use_registry("rocm", "gfx1100")
    scope = {"CASES": [BY_NAME["layer_norm_modulate"]], "PRIMITIVES": [], "DTYPES": DTYPES[:1]}
    for name, value in {**scope, "WIDTHS": (1156,), "TOKENS": 3}.items():
        monkeypatch.setattr(verify, name, value)
    assert main(["verify", "--device=cpu", "--json"]) == status
    document = json.loads(capsys.readouterr().out)
    [check], orders = document["checks"], document["orders_found"]
    assert [eval(each, vars(order_types)).order.lanes for each in orders] == lanes
    assert outcome in (check["fault"] or "identical")
    assert bool(check["values_compared"]) == (status == 0)
