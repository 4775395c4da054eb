"""The known ways in which a compiler spoils a kernel. Each test also shows the trap springing."""

import re

import pytest
import torch

from ci.native import building, chains, machine_code
from ci.native.building import VENDORS, Request
from ci.native.expecting import threads
from portable_fusions.kernels import launcher, tuning


def code_of(sample, **options):
    return machine_code.read(sample.build(**options), sample.target)


def order_of(sample):
    return next(use.order for use in sample.uses if use.order)


@pytest.mark.vendors("xpu")
def test_intel_deletes_a_bf16_round_trip_unless_it_is_guarded(target):
    values = 8  # to a thread, each rounded twice
    plain, guarded = (
        code_of(building.sample(target, "gated_residual", torch.bfloat16, **changes))
        for changes in ({"guard": "none"}, {})
    )
    assert plain.count("casts to bf16") == values
    assert guarded.count("roundings") == 2 * values


@pytest.mark.vendors("cuda")
def test_an_integer_is_rounded_to_fp32_on_its_way_to_bf16(target):
    code = building.sample(target, "casts", torch.bfloat16).build().asm["ttgir"]
    assert set(re.findall(r"arith\.(\w+) .* to tensor<[\dx]+bf16", code)) == {"truncf"}


@pytest.mark.vendors("cuda")
def test_a_sum_of_bf16_values_is_not_made_in_fp16(target):
    code = building.sample(target, "through_fp16", torch.bfloat16).build().asm["llir"]
    assert set(re.findall(r"= fadd (?:<\d+ x )?(\w+)", code)) == {"float"}


@pytest.mark.vendors("cuda", "rocm")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_contraction_is_off(dtype, target):
    def contracted(**changes):
        compiled = building.sample(target, "gated_residual", dtype, guard="none").build(**changes)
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
        sample = building.sample(target, name, torch.float32, guard=guard)
        return code_of(sample, enable_fp_fusion=contract).count("FMAs")

    assert fmas("none", contract=True) > fmas("bits", contract=True) == fmas("bits", contract=False)


@pytest.mark.vendors("rocm")
def test_amd_keeps_the_sign_of_a_zero_product_in_fp16(target):
    """A mixed FMA that adds +0 stands for product and cast. The guard puts the sign back."""
    plain, guarded = (
        code_of(
            building.sample(target, "div", torch.float16, **changes).changed(width=3071, tokens=1)
        ).text
        for changes in ({"guard": "none"}, {})
    )
    sign_bit = r"\b0x(ffff|8000)?8000\b"
    assert re.search(sign_bit, guarded)
    if not re.search(r"mix(lo|hi)_f16 .*, 0\b", plain):
        pytest.skip("this compiler does not fold the cast for this target")
    assert not re.search(sign_bit, plain)


@pytest.mark.vendors("rocm", "xpu")
def test_the_hardwares_reciprocal_is_not_folded_to_ieees(target):
    first = building.sample(target, "layer_norm_modulate", torch.bfloat16)
    samples = [*building.candidates(first.request)]
    hardware, ieee = (
        code_of(next(each for each in samples if order_of(each).norm.name.startswith(kind)))
        for kind in ("hardware", "ieee")
    )
    assert hardware.count("reciprocals") >= 12 > ieee.count("reciprocals")  # one to each count


@pytest.mark.vendors("rocm", "xpu")
def test_another_vendors_launch_option_is_refused(target):
    """Each kernel's own options have passed this same check, in being compiled."""
    with pytest.raises(KeyError, match="launch_pdl"):
        building.sample(target, "copy", torch.bfloat16).build(launch_pdl=True)


@pytest.mark.vendors("cuda", "rocm")
def test_layer_norms_long_tiles_pass_through_no_shared_memory(target):
    sample = building.sample(target, "layer_norm_modulate", torch.bfloat16)
    one_step, several = (
        sample.changed(width=width).build()
        for width in (512 if VENDORS[target] == "cuda" else 1024, 3072)
    )
    assert several.metadata.shared == one_step.metadata.shared


def test_the_widest_rows_stay_within_the_thread_limit(target, monkeypatch):
    def most_threads():
        names = (name for name in chains.ALL if "norm" in name)
        requests = (Request(target, each, torch.bfloat16, registry, width=8192) for each in names)
        launches = [sample.launch for each in requests for sample in each.samples()]
        return max(each.options["num_warps"] for each in launches) * lanes

    registry = building.registry(target)
    lanes = building.gpu_target(target).warp_size
    assert most_threads() <= 512
    if VENDORS[target] == "xpu":  # whose eager gives such a row 1,024 threads
        monkeypatch.setattr(tuning, "_MOST_THREADS", 2**20)
        assert most_threads() > 512


@pytest.mark.vendors("rocm")
@pytest.mark.parametrize("name", ["layer_norm_modulate", "packed_swiglu", "llama_rms_norm"])
def test_a_row_of_32768_is_compiled_within_the_thread_limit(name, target):
    sample = building.sample(target, name, torch.bfloat16).changed(width=32768, tokens=2)
    assert threads(sample.build()) <= 512


@pytest.mark.vendors("rocm")
def test_the_thread_limit_counts_the_targets_own_lanes(target):
    """Sixteen warps are as many threads as NVIDIA's kernels may take. Sixteen waves may be more."""
    sample = building.sample(target, "copy", torch.bfloat16, block=1024)
    assert threads(sample.build()) == 512
    assert (threads(sample.build(num_warps=16)) > 512) == target.startswith("gfx9")


@pytest.mark.vendors("rocm")
def test_a_large_tensor_gets_the_binary_that_the_probes_verified(target):
    """AMD's Triton can specialize on tensors below 2 GiB."""
    sample = building.sample(target, "gated_residual", torch.bfloat16)
    launch, verified = sample.launch, sample.build()
    for size in (4096, 2**31):
        tensors = [torch.empty(size, dtype=p.dtype, device="meta")[:4096] for p in launch.pointers]
        warmup = launcher.function_of(launch).warmup
        assert warmup(*tensors, *launch.numbers, grid=(1,), **launch.options).hash == verified.hash


def test_only_sm90_overlaps_a_launch_and_it_waits_before_it_loads(target):
    compiled = building.sample(target, "linear_swiglu", torch.bfloat16).build()
    assert ("inline_asm" in compiled.asm["ttir"]) == (target == "sm90")
    if target == "sm90":
        before, _ = compiled.asm["ptx"].split("griddepcontrol.wait")
        assert not re.search(r"ld\.global|cp\.async", before)
