"""Each kernel's machine code has wide loads, no spills and all its roundings; controls do not."""

import dataclasses
import math
import re

import pytest
import torch

from ci.native import building, machine_code
from ci.native.building import VENDORS, Case
from portable_fusions.kernels import launcher
from portable_fusions.ops.residual import GATED_RESIDUAL
from tests.support import planted, registries

# For each 16-bit value that a kernel stores, going by the formula in its docstring.
ROUNDINGS = {
    0: ["copy", "append_keys_values"],
    1: [
        *("layer_norm_modulate_fp32", "gated_residual_fp32", "gelu_tanh", "rms_norm"),
        *("gemma_rms_norm", "rope", "strided_rope", "complex_rope", "rms_norm_rope.two_pass"),
        *("linear_qkv", "residual_gemma_rms_norm"),
    ],
    # The rotations have three, but a compiler may merge the code for queries with that for keys.
    1.5: ["half_rope", "partial_half_rope", "residual_llama_rms_norm"],
    2: [
        *("swiglu", "packed_swiglu", "geglu", "gated_residual", "rms_norm_rope"),
        *("cast_rms_norm", "llama_rms_norm", "linear_swiglu.after_blas"),
        *("packed_linear_swiglu.after_blas", "linear_geglu.after_blas"),
    ],
    3: [
        *("modulate", "layer_norm_modulate.two_pass", "cast_rms_norm_complex_rope"),
        "residual_layer_norm_modulate",  # six for its two results
    ],
    4: ["layer_norm_modulate", "linear_swiglu", "packed_linear_swiglu", "linear_geglu"],
}
BY_NAME = {name: count for count, names in ROUNDINGS.items() for name in names}
MOST_SHARED_BYTES = {"cuda": 99 * 1024, "rocm": 64 * 1024, "xpu": 64 * 1024}  # on the least GPU


def threads(compiled):
    metadata = compiled.metadata
    return metadata.num_warps * getattr(metadata, "threads_per_warp", metadata.target.warp_size)


def faults(case, compiled):
    code, constants = machine_code.read(compiled, case.target), case.planned()[0].constants
    stores = re.findall(r"tt\.store .*: tensor<([\dx]+)x!tt\.ptr<b?f16>>", compiled.asm["ttir"])
    if case.op.name == "partial_half_rope":  # each third store only copies the rest of a head
        del stores[2::3]
    stored = sum(math.prod(map(int, shape.split("x"))) for shape in stores) / threads(compiled)
    assert stored or case.dtype == torch.float32
    if "PADDED" in constants and "HALF" not in constants:
        stored *= constants["WIDTH"] / constants["PADDED"]
    # A wide row's mean is read again by as many threads as eager has accumulators.
    rereads = constants.get("SUM") == "mean" and constants["BLOCK"] == 1
    roundings = BY_NAME.get(case.kernel.rung, BY_NAME[case.op.name])
    found = {
        "narrow loads": not code.count("wide loads")
        or (code.count("narrow loads") and not rereads),
        "spills": code.spilled,
        "lost roundings": code.count("roundings") < roundings * stored,
        "too many threads": threads(compiled) > 512,
    }
    return [fault for fault, is_there in found.items() if is_there]


def test_machine_code(case):
    compiled = case.build()
    assert faults(case, compiled) == []
    if case.target != "sm90":  # whose tilings are its own
        assert compiled.metadata.shared <= MOST_SHARED_BYTES[VENDORS[case.target]]
    assert dataclasses.replace(case, tokens=101).build().hash == compiled.hash


def test_the_outline_of_a_kernel_has_its_signature(case):
    def parameters(compiled):
        return {name: "*" if "*" in kind else kind for name, kind in compiled.src.signature.items()}

    if VENDORS[case.target] == "xpu":
        pytest.skip("Intel's Triton on PyPI is older than any that the launcher is for")
    outline = launcher._outline(case.planned()[0].source)
    assert [*parameters(outline).items()] == [*parameters(case.build()).items()]


def test_control_with_no_alignment(target):
    case = building.case(target, "gated_residual", torch.float16)
    assert "narrow loads" in faults(case, case.build(VECTOR=1))


def test_control_with_too_few_registers(target):
    case = building.case(target, "gated_residual", torch.float32)
    changes = {
        "cuda": {"BLOCK": 512, "maxnreg": 24},
        "rocm": {"BLOCK": 2**13, "waves_per_eu": 8},
        "xpu": {"BLOCK": 1024},
    }
    assert "spills" in faults(case, case.build(**changes[VENDORS[target]]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_control_with_a_rounding_left_out(dtype, target):
    tuning = registries.profile(VENDORS[target], target).tuning
    for fault, expected in [("none", []), ("missing rounding", ["lost roundings"])]:
        case = Case(target, GATED_RESIDUAL, planted.gated_residual(fault, tuning), dtype)
        assert faults(case, case.build()) == expected
