"""Machine code of every kernel, with no GPU. Triton must compile here, not interpret."""

import functools
import os
import pickle
from pathlib import Path

import pytest

from ci.targets import COMPILERS, TARGETS

os.environ.pop("TRITON_INTERPRET", None)


def pytest_addoption(parser):
    parser.addoption("--vendor", action="append", choices=list(TARGETS), help="whose targets")
    parser.addoption("--quick", action="store_true", help="one target each, and a few kernels")
    parser.addoption("--launches", type=Path, help="a file from ci.native.census")
    dtypes = ["bfloat16", "float16", "float32"]
    parser.addoption("--dtype", action="append", choices=dtypes, help="of the kernels (all)")


@functools.cache
def samples(config, target):
    from ci.native import building
    from portable_fusions.spec import DTYPES, dtype_name

    names = config.getoption("dtype")
    dtypes = [each for each in DTYPES if not names or dtype_name(each) in names]
    return building.samples(target, dtypes, quick=config.getoption("quick"))


def pytest_generate_tests(metafunc):
    import triton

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
    if "sample" in metafunc.fixturenames:
        found = [each for target in targets for each in samples(metafunc.config, target)]
        metafunc.parametrize("sample", found, ids=str)
    if "listed" in metafunc.fixturenames:
        path = metafunc.config.getoption("launches")
        listed = pickle.loads(path.read_bytes()) if path else {}
        cases = [
            pytest.param((target, launch), id=f"{target}-{model}-{number}")
            for target in targets
            for number, (model, launch) in enumerate(listed.get(target, ()))
        ]
        metafunc.parametrize("listed", cases)
