"""Machine code of every registered kernel, with no GPU. Triton must compile here, not interpret."""

import os

import pytest

from ci.targets import COMPILERS, TARGETS

os.environ.pop("TRITON_INTERPRET", None)


def pytest_addoption(parser):
    parser.addoption("--vendor", action="append", choices=list(TARGETS), help="whose targets")
    parser.addoption("--quick", action="store_true", help="one target each, and kernels in bf16")


def pytest_generate_tests(metafunc):
    import triton

    from ci.native import building

    vendors, quick = (metafunc.config.getoption(name) for name in ("vendor", "quick"))
    if not vendors:
        raise pytest.UsageError(f"name a --vendor: {', '.join(TARGETS)}")
    for vendor in vendors:
        if COMPILERS[vendor] not in triton.backends.backends:
            raise pytest.UsageError(f"Triton {triton.__version__} has no compiler for {vendor}")
    only = metafunc.definition.get_closest_marker("vendors")
    targets = [
        target
        for vendor in vendors
        if not only or vendor in only.args
        for target in TARGETS[vendor][: 1 if quick else None]
    ]
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", targets)
    if "case" in metafunc.fixturenames:
        cases = [case for target in targets for case in building.cases(target, quick=quick)]
        metafunc.parametrize("case", cases, ids=str)
