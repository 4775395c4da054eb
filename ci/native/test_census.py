"""Each kernel of the census's models compiles with no spills, and can be launched."""

from types import SimpleNamespace

from ci.native import building, expecting, machine_code
from portable_fusions.device import Device


def test_machine_code(listed):
    target, launch = listed
    vendor, compiled = building.VENDORS[target], building.build(launch, target)
    assert expecting.threads(compiled) <= expecting.MOST_THREADS
    assert compiled.metadata.shared <= expecting.MOST_SHARED_BYTES[vendor]
    where = SimpleNamespace(vendor=vendor)
    assert Device.can_launch(where, launch.programs, launch.options["num_warps"])
    assert not machine_code.read(compiled, target).spilled
