"""Any vendor's registry, for a device that need not be here."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

from portable_fusions import backends, compat

USUAL = {"cuda": "sm80", "rocm": "gfx942", "xpu": "pvc"}


def registry(vendor, /, architecture=None, release=compat.RELEASE, **traits):
    """What it holds under that release of torch."""
    traits = {"vendor": vendor, "most_threads": 1024, "execution_units": 512, **traits}
    device = SimpleNamespace(architecture=architecture or USUAL[vendor], **traits)
    with mock.patch.object(compat, "RELEASE", release):
        found = backends.built_in(vendor, device)
    return dataclasses.replace(found, name=vendor, target=backends.BUILT_IN[traits["vendor"]])


def quickened(registry, block=2048):
    """With larger blocks, since the interpreter's time goes by the program."""
    tilings = (dataclasses.replace(registry.tuning.tilings[0], columns=1024, step=256),)
    tuning = dataclasses.replace(registry.tuning, block=block, rows=64, ahead=2, tilings=tilings)
    return dataclasses.replace(registry, tuning=tuning)
