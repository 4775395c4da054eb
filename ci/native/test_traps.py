"""The known ways in which a compiler spoils a kernel. Each test also shows the trap springing."""

import re

import pytest
import torch

from ci.native import building, machine_code
from ci.native.building import VENDORS
from ci.native.test_kernels import threads
from portable_fusions.kernels import common
from portable_fusions.ops import OPS
from tests.support import registries


def code_of(target, name, dtype, **changes):
    return machine_code.read(building.case(target, name, dtype).build(**changes), target)


@pytest.mark.vendors("xpu")
def test_intel_deletes_a_bf16_round_trip_unless_it_is_guarded(target):
    values = 8  # to a thread, each rounded twice
    plain = code_of(target, "gated_residual", torch.bfloat16, GUARD="none")
    assert plain.count("casts to bf16") == values
    assert code_of(target, "gated_residual", torch.bfloat16).count("roundings") == 2 * values


@pytest.mark.vendors("cuda", "rocm")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_contraction_is_off(dtype, target):
    def contracted(**changes):
        compiled = building.case(target, "gated_residual", dtype).build(GUARD="none", **changes)
        code = compiled.asm["ptx" if VENDORS[target] == "cuda" else "amdgcn"]
        return re.search(r"fma\.rn\.|v_(pk_|dual_)?fma", code)

    assert contracted(enable_fp_fusion=True)
    assert not contracted()


@pytest.mark.vendors("cuda", "rocm")
@pytest.mark.parametrize(
    "name", ["gated_residual", "modulate", "rope", "half_rope", "gemma_rms_norm", "cast_rms_norm"]
)
def test_intels_guard_holds_where_the_contraction_switch_is_ignored(name, target):
    """Intel's Triton 3.5 to 3.7.1 always contracts. Another vendor's stands in, when told to."""

    def fmas(guard, contract):
        code = code_of(target, name, torch.float32, GUARD=guard, enable_fp_fusion=contract)
        return code.count("FMAs")

    assert fmas("none", contract=True) > fmas("bits", contract=True) == fmas("bits", contract=False)


@pytest.mark.vendors("rocm")
def test_amd_keeps_the_sign_of_a_zero_product_in_fp16(target):
    """A mixed FMA that adds +0 stands for product and cast. The guard puts the sign back."""
    plain, guarded = (
        code_of(target, "cast_rms_norm.two_pass", torch.float16, VECTOR=1, **changes).text
        for changes in ({"GUARD": "none"}, {})
    )
    sign_bit = r"\b0x(ffff|8000)?8000\b"
    assert re.search(sign_bit, guarded)
    if not re.search(r"mix(lo|hi)_f16 .*, 0\b", plain):
        pytest.skip("this compiler does not fold the cast for this target")
    assert not re.search(sign_bit, plain)


@pytest.mark.vendors("rocm", "xpu")
def test_the_hardwares_reciprocal_is_not_folded_to_ieees(target):
    hardware, ieee = (
        code_of(target, f"layer_norm_modulate.one_pass:{kind}_rcp", torch.bfloat16)
        for kind in ("hardware", "ieee")
    )
    assert hardware.count("reciprocals") >= 12 > ieee.count("reciprocals")  # one to each count


@pytest.mark.vendors("rocm", "xpu")
def test_another_vendors_launch_option_is_refused(target):
    """Each kernel's own options have passed this same check, in being compiled."""
    with pytest.raises(KeyError, match="launch_pdl"):
        building.case(target, "copy", torch.bfloat16).build(launch_pdl=True)


@pytest.mark.vendors("cuda", "rocm")
def test_layer_norms_long_tiles_pass_through_no_shared_memory(target):
    one_step, several = (
        building.case(target, "layer_norm_modulate", torch.bfloat16, width=width).build()
        for width in (512 if VENDORS[target] == "cuda" else 1024, 3072)
    )
    assert several.metadata.shared == one_step.metadata.shared


def test_the_widest_rows_stay_within_the_thread_limit(target, monkeypatch):
    def most_threads():
        launches = [
            building.Case(target, op, kernel, torch.bfloat16, 8192).planned()[0]
            for op in OPS
            for kernel in building.registry(target)[op.name]
            if "norm" in op.name and not op.apart
        ]
        return max(each.options["num_warps"] for each in launches) * lanes

    lanes = building.gpu_target(target).warp_size
    assert most_threads() <= 512
    if VENDORS[target] == "xpu":  # whose eager gives such a row 1,024 threads
        monkeypatch.setattr(common, "_MOST_THREADS", 2**20)
        assert most_threads() > 512


@pytest.mark.vendors("rocm")
@pytest.mark.parametrize("name", ["layer_norm_modulate.two_pass", "packed_swiglu", "modulate"])
def test_a_row_of_32768_is_compiled_within_the_thread_limit(name, target):
    compiled = building.case(target, name, torch.bfloat16, width=32768, tokens=2).build()
    assert compiled.metadata.num_warps * compiled.metadata.warp_size <= 1024


@pytest.mark.vendors("rocm")
def test_the_thread_limit_counts_the_targets_own_lanes(target):
    """Sixteen warps are as many threads as NVIDIA's kernels may take. Sixteen waves may be more."""
    tuning = registries.profile("rocm", target).tuning
    case = building.case(target, "copy", torch.bfloat16)
    assert threads(case.build(**tuning.options(warps=16))) == 512
    assert (threads(case.build(num_warps=16)) > 512) == target.startswith("gfx9")


@pytest.mark.vendors("rocm")
def test_a_large_tensor_gets_the_binary_that_the_probes_verified(target):
    """AMD's Triton can specialize on tensors below 2 GiB."""
    case = building.case(target, "gated_residual", torch.bfloat16)
    small, large = (
        [torch.empty(size, dtype=case.dtype, device="meta")[:4096]] * 3 for size in (4096, 2**31)
    )
    assert case.build((small, ())).hash == case.build((large, ())).hash


def test_only_sm90_overlaps_a_launch_and_it_waits_before_it_loads(target):
    compiled = building.case(target, "linear_swiglu.one_launch", torch.bfloat16).build()
    assert ("inline_asm" in compiled.asm["ttir"]) == (target == "sm90")
    if target == "sm90":
        before, _ = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert not re.search(r"ld\.global|cp\.async", before)
