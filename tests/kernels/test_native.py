"""Every kernel compiles for sm90 and gfx942, to code with the properties that we rely on."""

import json
import re

import pytest
import torch

from tests.support.processes import python

WIDE_LOAD = {
    "cuda": r"ld\.global\.v[24]\.b32|cp\.async\.cg",
    "rocm": r"(global|buffer)_load_dwordx[24]",
}
NARROW_LOAD = {"cuda": r"ld\.global\S*\.b16", "rocm": r"_load_(ushort|short_d16)"}
FMA = {"cuda": r"fma\.rn\.", "rocm": r"v_(pk_)?(fma|mad_mix)"}


@pytest.fixture(scope="module", params=["cuda", "rocm"])
def built(request):
    triton = pytest.importorskip("triton")
    if {"cuda": "nvidia", "rocm": "amd"}[request.param] not in triton.backends.backends:
        pytest.skip("this Triton has no compiler for the vendor")
    if request.param == "rocm" and triton.__version__.startswith("3.4") and not torch.version.hip:
        pytest.skip("Triton 3.4 needs ROCm's own linker")
    return request.param, json.loads(python("-m", "tests.support.native", request.param))


def test_loads_are_wide(built):
    vendor, output = built
    assert len(output["kernels"]) >= {"cuda": 83, "rocm": 72}[vendor]
    for name, kernel in output["kernels"].items():
        assert re.search(WIDE_LOAD[vendor], kernel["code"]), name
        assert "one_launch" not in name or not re.search(NARROW_LOAD[vendor], kernel["code"]), name
    assert not re.search(WIDE_LOAD[vendor], output["controls"]["unaligned"])
    assert re.search(NARROW_LOAD[vendor], output["controls"]["unaligned"])


def test_no_rounding_is_contracted_away(built):
    vendor, output = built
    for dtype in ("float16", "float32"):
        assert not re.search(FMA[vendor], output["kernels"][f"gated_residual {dtype}"]["code"])
    assert re.search(FMA[vendor], output["controls"]["contracted"])


def test_an_overlapped_launch_waits_before_it_loads(built):
    vendor, output = built
    code = output["kernels"]["linear_swiglu.one_launch bfloat16"]["code"]
    before, *after = code.split("griddepcontrol.wait")
    if vendor == "cuda":
        assert not re.search(r"ld\.global|cp\.async", before)
    assert len(after) == (vendor == "cuda")


def test_a_new_length_compiles_nothing(built):
    assert all(kernel["same_for_any_length"] for kernel in built[1]["kernels"].values())
