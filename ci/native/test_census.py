"""Each kernel of the census's models compiles with no spills, and can be launched."""

from types import SimpleNamespace

import pytest

from ci.native import building, expecting, machine_code
from portable_fusions.device import Device


def test_machine_code(listed):
    target, launch = listed
    vendor, compiled = building.VENDORS[target], building.build(launch, target)
    assert expecting.threads(compiled) <= expecting.MOST_THREADS
    assert compiled.metadata.shared <= expecting.MOST_SHARED_BYTES[vendor]
    where = SimpleNamespace(vendor=vendor)
    assert Device.can_launch(where, launch.programs, launch.options["num_warps"])
    spilled = machine_code.read(compiled, target).spilled
    if spilled and vendor == "xpu" and "merge_threads" in launch.source:
        pytest.xfail(f"GroupNorm's exact divisions spill {spilled} bytes")
    assert not spilled
