"""The suite runs on the first GPU if there is one, and otherwise on a simulated one.

TEST_ON chooses instead: ``interpreter``, or a vendor whose GPU must then be here.
TEST_WITH_IPEX imports IPEX first. TEST_WITH_HUB adds the tests that download small models.
"""

import dataclasses
import gc
import importlib.util
import logging
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from portable_fusions import backends
from portable_fusions import device as devices
from portable_fusions.backends import ipex
from portable_fusions.capture import stretches
from portable_fusions.cli.workloads import generation
from portable_fusions.regions import paying
from portable_fusions.replay import joints
from portable_fusions.replay import traces as replayed
from portable_fusions.runtime import obstacles
from portable_fusions.verify import gate, search, timing

pytest.register_assert_rewrite("tests.support")

from tests.support import graphs, registries, simulation  # noqa: E402

TEST_ON = os.environ.get("TEST_ON")
if TEST_ON == "interpreter":
    devices.GPU_TYPES = ()  # the commands would choose a GPU too
_VENDORS = [TEST_ON] if TEST_ON else backends.BUILT_IN
GPU = next((each for each in devices.available() if each.vendor in _VENDORS), None)
HAS_TRITON = importlib.util.find_spec("triton") is not None

os.environ.pop("PORTABLE_FUSIONS", None)
os.environ.pop(backends.VARIABLE, None)
if not os.environ.get("TEST_WITH_HUB"):
    os.environ["HF_HUB_OFFLINE"] = "1"
if GPU is None and HAS_TRITON:
    os.environ["TRITON_INTERPRET"] = "1"  # IPEX imports Triton, which reads this once
if os.environ.get("TEST_WITH_IPEX"):
    importlib.import_module(ipex.MODULE)
if GPU is None and HAS_TRITON:
    simulation.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

gc.set_threshold(50_000)  # Dynamo and the interpreter make many objects that live briefly

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    if TEST_ON and not (HAS_TRITON and (GPU or TEST_ON == "interpreter")):
        raise pytest.UsageError(f"TEST_ON is {TEST_ON!r}, but there is no such GPU, or no Triton")


def pytest_report_header():
    return f"kernels run on: {GPU.name if GPU else 'the CPU, in the Triton interpreter'}"


def pytest_runtest_setup(item):
    if GPU is None and item.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hub") and not os.environ.get("TEST_WITH_HUB"):
        pytest.skip("needs TEST_WITH_HUB=1")


@pytest.fixture(scope="session")
def default_registry():
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    return backends.for_device(GPU) if GPU else simulation.registry()


@pytest.fixture
def device(default_registry, monkeypatch):
    """The ``torch.device`` on which kernels run."""
    where = GPU or devices.of(torch.device("cpu"))
    monkeypatch.setattr(backends, "_found", {where: default_registry})
    monkeypatch.setattr(obstacles, "era", object())
    monkeypatch.setattr(
        timing, "measure_speedup", lambda *contenders, **how: 2.0
    )  # no test is timed
    monkeypatch.setattr(paying, "WARM", math.inf)
    if GPU is None:
        simulation.attach(monkeypatch)
    return where.handle


@pytest.fixture
def unprobed(device, monkeypatch):
    """Spares the interpreter the probes, which take it seconds for each signature."""
    if GPU is None:
        simulation.skip_probes(monkeypatch)


@pytest.fixture
def unlogged():
    """pytest keeps what Dynamo logs."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture
def replaying(device, unprobed, monkeypatch):
    """For tests of ``graphs=True``."""
    monkeypatch.setattr(replayed, "measure_gain", lambda *contenders: 2.0)
    monkeypatch.setattr(joints, "_MOST_TRACES", 0)  # a timing decides whether one is made
    if device.type == "cpu":
        graphs.attach(monkeypatch)
    if not devices.of(device).has_graphs:
        pytest.skip("needs graphs")
    with torch.nn.attention.sdpa_kernel(generation.NOT_CUDNN):  # whose bits vary in decoding
        yield


@pytest.fixture
def cuda_order(device):
    """For tests that know which widths take one pass, and which orders are wrong."""
    if GPU and GPU.vendor != "cuda":
        pytest.skip("needs CUDA's summation order")


@pytest.fixture
def change_registry(device, default_registry):
    """Call it with other values for the fields of the device's registry."""

    def change(registry=default_registry, **changes):
        registry = dataclasses.replace(registry, target=default_registry.target, **changes)
        backends._found[devices.of(device)] = registry
        obstacles.forget()
        return registry

    return change


@pytest.fixture
def use_registry(change_registry):
    """Call it with what ``registries.registry`` takes, to run that registry on the device."""

    def use(*args, **kwargs):
        found = registries.registry(*args, **kwargs, **{"vendor": GPU.vendor} if GPU else {})
        return change_registry(found if GPU else registries.quickened(found))

    return use


@pytest.fixture
def checks(device, monkeypatch):
    """Forgets all verdicts, and lists the name of each examination from then on."""
    made, judge = [], gate._judge
    monkeypatch.setattr(gate, "_verdicts", {})
    monkeypatch.setattr(search, "_found", {})
    monkeypatch.setattr(gate, "_judge", lambda *given: made.append(given[2]) or judge(*given))
    return made


@pytest.fixture
def unsearched(monkeypatch):
    """For tests of the gate: a search finds no order, not even one that the registry has."""
    first = search._first
    monkeypatch.setattr(search, "_first", lambda orders, *rest: first(iter(()), *rest))


@pytest.fixture
def traces(monkeypatch):
    """Lists each graph that is handed to the compiler."""
    made, stock = [], stretches.gathered
    monkeypatch.setattr(stretches, "gathered", lambda g, **how: made.append(g) or stock(g, **how))
    return made


@pytest.fixture
def dtype():
    return torch.bfloat16


@pytest.fixture
def randn(device, dtype):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device).to(dtype)
