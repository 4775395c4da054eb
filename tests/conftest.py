"""The suite runs on the first GPU if there is one, and otherwise on a simulated one.

TEST_ON chooses instead: ``interpreter``, or a vendor whose GPU must then be here.
TEST_WITH_IPEX imports IPEX first.
"""

import dataclasses
import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from portable_fusions import backends, dispatch, gate, ipex, products, rewrite
from portable_fusions import device as devices
from portable_fusions.cli import generation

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


@pytest.fixture(scope="session")
def default_backend():
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    return backends.for_device(GPU) if GPU else simulation.backend()


@pytest.fixture
def device(default_backend, monkeypatch):
    """The ``torch.device`` on which kernels run."""
    where = GPU or devices.of(torch.device("cpu"))
    monkeypatch.setattr(backends, "_found", {where: default_backend})
    monkeypatch.setattr(dispatch, "_plans", {})
    monkeypatch.setattr(dispatch, "era", object())
    monkeypatch.setattr(products, "measure_speedup", lambda *contenders: 2.0)  # no test is timed
    if GPU is None:
        simulation.attach(monkeypatch)
    return where.handle


@pytest.fixture
def unprobed(device, monkeypatch):
    """Spares the interpreter the probes, which take it seconds for each signature."""
    if GPU is None:
        simulation.skip_probes(monkeypatch)


@pytest.fixture
def replaying(device, unprobed, monkeypatch):
    """For tests of ``graphs=True``."""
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
def use_ladders(device, default_backend):
    """Call it to put other kernels in the device's registry."""

    def use(**ladders):
        backend = dataclasses.replace(default_backend, ladders=ladders)
        backends._found[devices.of(device)] = backend
        dispatch.forget()

    return use


@pytest.fixture
def use_registry(use_ladders):
    """Call it with what ``registries.profile`` takes, to run that registry on the device."""
    from portable_fusions.backends import ladders

    def use(*args, **kwargs):
        profile = registries.profile(*args, **kwargs, **{"vendor": GPU.vendor} if GPU else {})
        built = ladders.build(profile if GPU else registries.quickened(profile))
        use_ladders(**built)
        return built

    return use


@pytest.fixture
def checks(device, monkeypatch):
    """Forgets all verdicts, and lists the signature of each verification from then on."""
    made, check = [], gate.check
    monkeypatch.setattr(gate, "_verdicts", {})
    monkeypatch.setattr(gate, "_pauses", {})
    monkeypatch.setattr(gate, "check", lambda trial: made.append(trial.signature) or check(trial))
    return made


@pytest.fixture
def traces(monkeypatch):
    made, stock = [], rewrite.rewrite
    monkeypatch.setattr(rewrite, "rewrite", lambda gm: made.append(gm) or stock(gm))
    return made


@pytest.fixture
def dtype():
    return torch.bfloat16


@pytest.fixture
def randn(device, dtype):
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device).to(dtype)
