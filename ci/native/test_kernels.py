"""Each kernel's machine code has wide loads, no spills and all its roundings; controls do not."""

import dataclasses
import re

import pytest
import torch

from ci.native import building, chains, expecting, machine_code
from ci.native.building import VENDORS, Request
from portable_fusions.compat import launching
from portable_fusions.compiler import primitives, reductions
from portable_fusions.kernels import launcher


def faults(sample, compiled):
    code = machine_code.read(compiled, sample.target)
    # The products' tilings for sm90 are its own.
    is_own = sample.target == "sm90" and not sample.kernels
    most_shared = 227 * 1024 if is_own else expecting.MOST_SHARED_BYTES[VENDORS[sample.target]]
    found = {
        "no wide loads": expecting.loads_rows(sample) and not code.count("wide loads"),
        "narrow loads": code.count("narrow loads") and not expecting.loads_single_values(sample),
        "spills": code.spilled and not expecting.has_a_stack(sample),
        "lost roundings": code.count("roundings") < expecting.roundings(sample, compiled),
        "too many threads": expecting.threads(compiled) > expecting.MOST_THREADS,
        "too much shared memory": compiled.metadata.shared > most_shared,
    }
    return [fault for fault, is_there in found.items() if is_there]


def test_machine_code(sample):
    assert faults(sample, sample.build()) == []


def test_a_new_length_gets_the_same_binary(sample):
    longer = sample.changed(tokens=101)
    last = sample._replace(position=-1)  # an earlier one may read only a gate, which has no length
    assert last.changed(tokens=101).launch.numbers != last.changed().launch.numbers
    assert longer.launch.binary == sample.launch.binary
    assert longer.build().hash == sample.build().hash


@pytest.mark.vendors("cuda", "rocm")  # Intel's Triton on PyPI is older than the launcher allows
def test_the_outline_of_a_kernel_has_its_signature(sample):
    def parameters(compiled):
        return {name: "*" if "*" in kind else kind for name, kind in compiled.src.signature.items()}

    outline = launching.outline(launcher.function_of(sample.launch))
    assert [*parameters(outline).items()] == [*parameters(sample.build()).items()]


def test_the_cases_have_every_primitive(target):
    registry = building.registry(target)
    planned = [Request(target, name, torch.bfloat16, registry).samples() for name in chains.ALL]
    assert all(planned)
    used = {use.row for samples in planned for each in samples for use in each.uses}
    rows = [*primitives.TABLE_OF_PRIMITIVES, *primitives.COMPLEX_PRODUCT]
    rows += [row for each in reductions.BY_NAME.values() for row in each]
    assert [row for row in rows if row not in used] == []


def test_control_with_an_odd_width(target):
    sample = building.sample(target, "gated_residual", torch.float16).changed(width=3071)
    assert {"no wide loads", "narrow loads"} <= {*faults(sample, sample.build())}


def test_control_with_too_few_registers(target):
    block, options = {
        "cuda": (4096, {"maxnreg": 24}),
        "rocm": (2**13, {"waves_per_eu": 8}),
        "xpu": (4096, {}),
    }[VENDORS[target]]
    sample = building.sample(target, "gated_residual", torch.float32, block=block)
    assert "spills" in faults(sample, sample.build(**options))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gated_residual", torch.bfloat16),
        ("gated_residual", torch.float16),
        ("layer_norm_modulate", torch.bfloat16),
    ],
    ids=str,
)
def test_control_with_a_rounding_left_out(name, dtype, target):
    sample = building.sample(target, name, dtype)
    rounding = r"rounded(\(.*), tl\.b?float16, GUARD\)"
    source = re.sub(rounding, r"\1)", sample.launch.source, count=1)
    spoiled = building.build(dataclasses.replace(sample.launch, source=source), target)
    assert faults(sample, sample.build()) == []
    assert faults(sample, spoiled) == ["lost roundings"]
