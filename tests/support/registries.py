"""Any vendor's registry, for a device that need not be here."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

from portable_fusions import backends, compat

USUAL = {"cuda": "sm80", "rocm": "gfx942", "xpu": "pvc"}


def profile(vendor, /, architecture=None, release=compat.RELEASE, **traits):
    """What the registry chooses under that release of torch."""
    traits = {"vendor": vendor, "most_threads": 1024, "execution_units": 512, **traits}
    device = SimpleNamespace(architecture=architecture or USUAL[vendor], **traits)
    with mock.patch.multiple(compat, RELEASE=release, HAS_FUSED_RMS_NORM=release >= (2, 9)):
        return backends.profile(vendor, device)


def quickened(profile, block=2048):
    """With larger blocks, since the interpreter's time goes by the program."""
    return dataclasses.replace(
        profile,
        tuning=dataclasses.replace(profile.tuning, block=block, rows=64),
        tilings=(dataclasses.replace(profile.tilings[0], columns=1024, step=256),),
    )
