"""The one-pass kernels equal each vendor's NumPy model, and CUDA's model equals real eager."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from portable_fusions import compat, layout
from portable_fusions import device as devices
from portable_fusions.kernels.launcher import Runner
from portable_fusions.ops import layer_norm, rms_norm
from portable_fusions.spec import Call
from tests.support import registries
from tests.support.checks import assert_same_bits
from tests.support.eager.cuda import Cuda
from tests.support.eager.rocm import Rocm
from tests.support.eager.xpu import Xpu

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

from portable_fusions.backends import ladders  # noqa: E402

EPS = 1e-6
HARDWARE = "the device's own reciprocal"
SMALL_XPU = {"vendor": "xpu", "execution_units": 4}  # crowded from five rows on


@pytest.fixture
def dtype():
    return torch.float32  # a wrong order shows at once


@triton.jit
def reciprocals(values, SIZE: tl.constexpr):
    at = values + tl.arange(0, SIZE)
    tl.store(at, libdevice.fast_dividef(1.0, tl.load(at)))


@functools.cache
def reciprocal_of(device):
    table = torch.arange(1.0, 8193.0, device=device)
    reciprocals[(1,)](table, len(table))
    return lambda counts: table.cpu().numpy()[counts.astype(int) - 1]


def candidate(op, name, registry, device):
    if device.type == "xpu" != registry["vendor"]:
        pytest.skip("Intel's compiler needs its own registry's guard")
    profile = registries.profile(registry["vendor"], **{"release": (2, 14), **registry})
    if device.type == "cpu":
        profile = registries.quickened(profile)
    [kernel] = (k for k in ladders.build(profile)[op.name] if k.name == f"{op.name}.{name}")
    return kernel


def recorded(kernel, tensors, columns):
    """The fp32 statistics that the kernel finds for each row."""
    x = tensors[0]
    call = Call(layout.view_of(x), tuple(map(layout.view_of, tensors)))
    statistics = x.new_zeros(len(x), columns)
    launch = kernel.recording(kernel.plan(call), statistics)
    Runner(launch, call, devices.of(x.device))(None, tensors, (EPS,))
    return statistics


def rstd(variance, device):
    if device.type == "cpu":  # as the interpreter does it
        return torch.tensor(1 / np.sqrt(variance + np.float32(EPS)))
    return torch.rsqrt(torch.tensor(variance, device=device) + EPS)


def case(registry, name, model, **changes):
    label = "-".join([*map(str, registry.values()), name, *map(str, changes.values())])
    return pytest.param(registry, f"one_pass:{name}".rstrip(":"), model, changes, id=label)


CUDA, CDNA, XPU = ({"vendor": vendor} for vendor in ("cuda", "rocm", "xpu"))
RDNA = {"vendor": "rocm", "architecture": "gfx1100"}


@pytest.mark.parametrize(
    ("registry", "name", "model", "changes"),
    [
        case(CUDA, "", Cuda),
        case(CDNA, "ieee_rcp", Rocm, lanes=64),
        case(CDNA, "ieee_rcp_no_fma", Rocm, lanes=64, fused_squares=False),
        case(CDNA, "hardware_rcp", Rocm, lanes=64, reciprocal=HARDWARE),
        case(CDNA, "hardware_rcp_no_fma", Rocm, lanes=64, reciprocal=HARDWARE, fused_squares=False),
        case(RDNA, "ieee_rcp", Rocm, lanes=32),
        case(RDNA, "hardware_rcp", Rocm, lanes=32, reciprocal=HARDWARE),
        case({**SMALL_XPU, "release": (2, 11)}, "ieee_rcp", Xpu, version=(2, 11)),
        case({**XPU, "most_threads": 512}, "ieee_rcp", Xpu, max_work_group=512),
        case(XPU, "hardware_rcp", Xpu, reciprocal=HARDWARE),
        case(SMALL_XPU, "hardware_rcp", Xpu, reciprocal=HARDWARE, hardware_threads=32),
    ],
)
def test_layer_norm(registry, name, model, changes, device, randn):
    if "reciprocal" in changes:
        changes = {**changes, "reciprocal": reciprocal_of(device)}
    kernel = candidate(layer_norm.LAYER_NORM_MODULATE, name, registry, device)
    for width in (188, 1156, 3072, 5248):
        x = randn(24, width) + 2
        mean, variance = model(**changes).mean_and_variance(x.cpu().numpy())
        found = recorded(kernel, (x, x, x), columns=2)
        assert_same_bits(found[:, 0], torch.tensor(mean, device=device))
        assert_same_bits(found[:, 1], rstd(variance, device))


@pytest.mark.parametrize(
    ("registry", "name", "model", "changes"),
    [
        case(CUDA, "", Cuda),
        case({**CUDA, "release": (2, 8)}, "", Cuda, version=(2, 8)),
        case(CDNA, "fma", Rocm, lanes=64),
        case(CDNA, "no_fma", Rocm, lanes=64, fused_squares=False),
        case(RDNA, "", Rocm, lanes=32),
        case(XPU, "", Xpu),
        case({**XPU, "release": (2, 11)}, "", Xpu, version=(2, 11)),
    ],
)
def test_rms_norm(registry, name, model, changes, device, randn):
    kernel = candidate(rms_norm.RMS_NORM, name, registry, device)
    for width in (64, 96, 128, 256, 512):
        x = randn(40, width) ** 3
        expected = rstd(model(**changes).mean_of_squares(x.cpu().numpy()), device)
        assert_same_bits(recorded(kernel, (x, x[0]), columns=1)[:, 0], expected)


# Each way for a block to divide its threads, on both sides of each limit.
MEANS = [(1, 100), (16, 64), (16, 100), (2, 128), (33, 128), (1, 132), (9, 256), (5, 1152)]
MEANS += [(17, 576), (1, 8192), (3, 8192), (16, 8188)]


@pytest.mark.parametrize(
    ("registry", "name", "model", "changes"),
    [
        case(CUDA, "", Cuda),
        case({**CUDA, "release": (2, 9)}, "", Cuda, version=(2, 9)),
        case(CDNA, "", Rocm, lanes=64),
        case(RDNA, "", Rocm, lanes=32),
        case({**CDNA, "release": (2, 8)}, "down_first", Rocm, lanes=64, version=(2, 8)),
        case(
            {**RDNA, "release": (2, 10)},
            "unshared",
            Rocm,
            lanes=32,
            version=(2, 10),
            compute_units=48,
        ),
        case(XPU, "", Xpu),
        case({**XPU, "most_threads": 512}, "", Xpu, max_work_group=512),
    ],
)
def test_mean(registry, name, model, changes, device, randn):
    kernel = candidate(rms_norm.LLAMA_RMS_NORM, name, registry, device)
    for rows, width in MEANS:
        for x in randn(-(-6 // rows), rows, width) ** 3:
            expected = rstd(model(**changes).mean((x * x).cpu().numpy()), device)
            assert_same_bits(recorded(kernel, (x, x[0]), columns=1)[:, 0], expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("width", [4, 20, 64, 100, 128, 188, 388, 1156, 3072, 5248, 8188, 8192])
def test_cudas_model_is_real_eager(width, device, randn):
    model = Cuda(compat.RELEASE)
    for rows in (1, 2, 3, 4, 7, 8, 15, 16, 17, 200):
        x = randn(rows, width) + 3
        mean, variance = model.mean_and_variance(x.cpu().numpy())
        _, eagers_mean, eagers_rstd = torch.native_layer_norm(x, [width], None, None, EPS)
        assert_same_bits(torch.tensor(mean, device=device), eagers_mean[:, 0])
        assert_same_bits(rstd(variance, device), eagers_rstd[:, 0])
        scale = rstd(model.mean_of_squares(x.cpu().numpy()), device)
        assert_same_bits(scale[:, None] * x, F.rms_norm(x, (width,), None, EPS))
        assert_same_bits(torch.tensor(model.mean(x.cpu().numpy())), x.mean(-1).cpu())
