"""The probes bite: they reject a kernel with a planted fault, where the live data would not."""

import functools
import re
import warnings

import pytest
import torch

import portable_fusions as pf
from portable_fusions import compat
from portable_fusions.cli.workloads.cases import BY_NAME, PRIMITIVES
from portable_fusions.compiler import primitives
from portable_fusions.kernels.orders import NormOrder, SumOrder
from portable_fusions.runtime import obstacles
from portable_fusions.verify import gate, probes
from portable_fusions.verify.probes import ELEMENTS
from tests.support import planted
from tests.support.checks import (
    DTYPES,
    assert_eager,
    assert_fused,
    assert_identical,
    calls,
    run,
    thorough,
)

BF16, FP16, FP32 = DTYPES
CASES = BY_NAME | {case.name: case for case in PRIMITIVES}
WIDTH = 1152  # whose reciprocal is not exact, and of which a thread takes several steps

pytestmark = pytest.mark.usefixtures("checks")


@pytest.fixture
def ones(device, dtype):
    return lambda *shape: torch.ones(shape, dtype=dtype, device=device)


def is_rejected_by_probes(case, tensors):
    """In any event the result must be eager's."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("always", "portable_fusions")
        results = run(case, *tensors)
    for pair in zip(results, case.expected(tensors), strict=True):
        assert_identical(*pair)
    messages = [str(each.message) for each in warned if "portable_fusions" in str(each.message)]
    assert not any("failed to run" in each for each in messages), messages
    # Only a probe's verdict starts a search.
    return any(re.search("differs from eager .* probe |no order", each) for each in messages)


def sweep(case, tensors, faults):
    """The number of faults that were planted, and those that got past the probes."""
    with calls() as made:
        kernels = planted.kernels_of(lambda: run(case, *tensors))
    assert [reason for _, reason in made] == [gate.VERIFIED]
    honest, count, escaped = dict(gate._verdicts), 0, []
    for kernel in kernels:
        for fault in faults:
            for number, line in fault(kernel):
                count, gate._verdicts = count + 1, dict(honest)
                with planted.planting(kernel, number, line):
                    if not is_rejected_by_probes(case, tensors):
                        escaped.append(f"{fault.__name__}: {line.strip()}")
    return count, escaped


@pytest.mark.parametrize(
    ("name", "dtype", "faults"),
    [
        ("gated_residual", BF16, planted.FAULTS),
        ("gated_residual_fp32", FP16, [planted.contraction, planted.lost_negative_zero]),
        ("rope", BF16, [planted.contraction, planted.tritons_own_minus]),
        ("layer_norm_modulate_fp32", BF16, [planted.contraction, planted.lost_nan]),
        ("rms_norm_rope", FP16, [planted.dropped_rounding, planted.tritons_own_minus]),
    ],
    ids=lambda value: "" if isinstance(value, list | tuple) else str(value),
)
def test_some_faults(name, faults, ones):
    count, escaped = sweep(CASES[name], CASES[name].example(ones, 2, 128), faults)
    assert count >= 2
    assert escaped == []


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("swiglu", "gated_residual", "gated_residual_fp32", "modulate", "packed_geglu"),
        *("rope", "strided_rope", "half_rope", "rms_norm_rope", "cast_rms_norm"),
        *("layer_norm_modulate", "layer_norm_modulate_fp32", "residual_layer_norm"),
        *("gemma_rms_norm", "residual_llama_rms_norm", "tanh_gated_norm"),
    ],
)
def test_every_fault_in_every_place(name, ones, monkeypatch, record_property):
    monkeypatch.setattr(probes, "ELEMENTS", ELEMENTS)  # the simulation has fewer
    count, escaped = sweep(CASES[name], CASES[name].example(ones, 2, WIDTH), planted.FAULTS)
    record_property("planted", count)
    assert count >= 4
    assert escaped == []


def test_a_rejected_kernel_is_retired_for_good(checks, ones):
    x = ones(4, 64)
    [kernel] = planted.kernels_of(lambda: assert_fused(pf.gated_residual, x, x, x))
    checks.clear()
    with planted.planting(kernel, *next(planted.lost_nan(kernel))):
        with pytest.warns(RuntimeWarning, match="differs from eager in .* probe outputs") as caught:
            assert_eager(pf.gated_residual, x, x, x, because="retired")
        assert_eager(pf.gated_residual, x[:2], x[:2], x[:2], because="retired")
    assert (len(caught), checks) == (1, ["mul_add"])


@pytest.mark.parametrize("dtype", [FP32], ids=str)
def test_the_first_live_call_is_checked_too(ones):
    x, gate, update = ones(3, 4, 64)
    x[2, 5] = 12344.0
    [kernel] = planted.kernels_of(lambda: assert_fused(pf.gated_residual, x, gate, update))
    with planted.planting(kernel, *next(planted.wrong_only_at_12345(kernel))):
        with pytest.warns(RuntimeWarning, match="1 of 256 live outputs"):
            assert_eager(pf.gated_residual, x, gate, update, because="retired")
        assert_eager(pf.gated_residual, x[:2], gate[:2], update[:2], because="retired")


ORDERS = {
    "64 threads": {"layer_norms": (NormOrder(64, 32),), "rms_norms": (NormOrder(64, 32),)},
    "16 lanes": {"layer_norms": (NormOrder(128, 16),), "rms_norms": (NormOrder(128, 16),)},
    "64 lanes": {"layer_norms": (NormOrder(128, 64),), "rms_norms": (NormOrder(128, 64),)},
    "a smaller block": {"sums": (SumOrder(64, 32),)},
    "a larger wave": {"sums": (SumOrder(512, 64, pairs_neighbours=True),)},
}
WRONG_ORDERS = [
    *(
        (name, order)
        for name in ("layer_norm_modulate", "tanh_gated_norm")
        for order in [*ORDERS][:3]
    ),
    ("rms_norm", "16 lanes"),
    ("rms_norm_rope", "16 lanes"),
    *(
        (name, order)
        for name in ("llama_rms_norm", "sum", "mean", "vector_norm")
        for order in [*ORDERS][3:]
    ),
]
QUICK_ORDERS = [
    ("layer_norm_modulate", "64 lanes", BF16),
    ("rms_norm_rope", "16 lanes", BF16),
    ("sum", "a larger wave", BF16),
]
ALL_ORDERS = [(*each, dtype) for each in WRONG_ORDERS for dtype in DTYPES]


@pytest.mark.usefixtures("cuda_order", "unsearched")
@pytest.mark.parametrize(
    ("name", "order", "dtype"),
    [*QUICK_ORDERS, *thorough(*(each for each in ALL_ORDERS if each not in QUICK_ORDERS))],
    ids=str,
)
def test_another_order_gives_way_to_eagers_own_reduction(name, order, change_registry, ones):
    if name.startswith("rms_norm") and compat.RELEASE < (2, 9):
        pytest.skip("eager has no fused RMSNorm")
    change_registry(**ORDERS[order])
    case, tensors = CASES[name], CASES[name].example(ones, 2, WIDTH)
    assert is_rejected_by_probes(case, tensors)
    decision = case.decision(tensors)
    assert "is retired" in decision.reason
    assert "statistics" not in (decision.source or "")
    assert (decision.kernel is None) == (name in ("rms_norm", "sum", "mean", "vector_norm"))


@pytest.mark.usefixtures("cuda_order", "unsearched")
@pytest.mark.parametrize(("rows", "taken_for"), [(8, 16), *thorough((1, 4), (16, 8))])
def test_the_order_of_mean_for_another_row_count(rows, taken_for, monkeypatch, ones):
    def tree(order, rows, *row):
        return honest(order, taken_for, *row)[0], honest(order, rows, *row)[1]

    honest, case = SumOrder.tree, CASES["llama_rms_norm"]
    monkeypatch.setattr(SumOrder, "tree", tree)
    assert is_rejected_by_probes(case, case.example(ones, rows, 1024))


@pytest.mark.parametrize("dtype", [BF16, *thorough(FP16)], ids=str)
@pytest.mark.usefixtures("cuda_order")
def test_a_complex_product_with_its_fma_elsewhere_is_respelled(monkeypatch, checks, ones):
    case = CASES["complex_rope"]
    tensors = case.example(ones, 2, 128)
    source, count = case.decision(tensors).source, len(checks)
    swapped = functools.partial(primitives.row, "mul")
    rows = [swapped(*row.formulas[::-1], eager=row.eager) for row in primitives.COMPLEX_PRODUCT]
    monkeypatch.setattr(primitives, "COMPLEX_PRODUCT", rows)
    obstacles.forget()
    assert case.decision(tensors).source == source
    assert checks[count:].count("mul in float32") == 4  # each part's wrong spelling, then its right
