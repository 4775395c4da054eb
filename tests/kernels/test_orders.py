"""Generated reductions equal each vendor's NumPy model, and CUDA's model equals real eager."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from portable_fusions import compat
from portable_fusions import device as devices
from portable_fusions.compiler import grouping
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.kernel import Binding
from portable_fusions.runtime.fused import Fused
from portable_fusions.verify import gate
from tests.support import registries
from tests.support.checks import DTYPES, assert_same_bits, thorough
from tests.support.eager import arithmetic as do
from tests.support.eager.cuda import Cuda
from tests.support.eager.rocm import Rocm
from tests.support.eager.xpu import Xpu
from tests.support.passes import needs_fused_rms_norm

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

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


def only(kind, name, traits, device):
    """That vendor's registry, with no other order of this kind than the named one."""
    traits = {"release": (2, 14), **traits}
    if device.type == "xpu" != traits["vendor"]:
        pytest.skip("Intel's compiler needs its own registry's guard")
    registry = registries.registry(traits["vendor"], **traits)
    if device.type == "cpu":
        registry = registries.quickened(registry, block=256)
    [order] = (each for each in getattr(registry, kind) if each.name == name)
    return dataclasses.replace(registry, **{kind: (order,)})


def recorded(function, x, registry, columns=1, **choices):
    """The fp32 statistics that the function's kernel finds for each row. No gate is asked."""
    program = Fused("reduction", function).request((x,), ()).program()
    [group] = grouping.stages_of(program, Choices(registry, **choices))
    [[_, [kernel], _]] = group.jobs
    binding = Binding(kernel.body.rows)
    binding.statistics = "statistics"
    memory = {0: x, "statistics": x.new_zeros(len(x), columns, dtype=torch.float32)}
    memory |= {buffer: torch.empty_like(x) for buffer in group.allocated}
    gate.run(devices.of(x.device), kernel.launch(binding), memory)
    return memory["statistics"]


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=EPS)


def rms_norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


def rstd(variance, device):
    if device.type == "cpu":  # as the interpreter does it
        return torch.tensor(1 / np.sqrt(variance + np.float32(EPS)))
    return torch.rsqrt(torch.tensor(variance, device=device) + EPS)


def case(registry, name, model, **changes):
    label = "-".join([*map(str, registry.values()), name, *map(str, changes.values())])
    return pytest.param(registry, name, model, changes, id=label)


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
@pytest.mark.parametrize("width", [1156, *thorough(188, 3072, 5248)])
def test_layer_norm(registry, name, model, changes, width, device, randn):
    if "reciprocal" in changes:
        changes = {**changes, "reciprocal": reciprocal_of(device)}
    x = randn(24, width) + 2
    mean, variance = model(**changes).mean_and_variance(x.cpu().numpy())
    found = recorded(layer_norm, x, only("layer_norms", name, registry, device), columns=2)
    assert_same_bits(found[:, 0], torch.tensor(mean, device=device))
    assert_same_bits(found[:, 1], rstd(variance, device))


@needs_fused_rms_norm
@pytest.mark.parametrize(
    ("registry", "name", "model", "changes"),
    [
        case(CUDA, "", Cuda),
        case(CDNA, "fma", Rocm, lanes=64),
        case(CDNA, "no_fma", Rocm, lanes=64, fused_squares=False),
        case(RDNA, "", Rocm, lanes=32),
        case(XPU, "", Xpu),
        case(SMALL_XPU, "", Xpu, hardware_threads=32),
    ],
)
@pytest.mark.parametrize("width", [96, 512, 1156, *thorough(64, 128, 256, 516, 3072, 5248, 16384)])
def test_rms_norm(registry, name, model, changes, width, device, randn):
    x = randn(40, width) ** 3
    found = recorded(rms_norm, x, only("rms_norms", name, registry, device))
    assert_same_bits(found[:, 0], rstd(model(**changes).mean_of_squares(x.cpu().numpy()), device))


# Each way for a block to divide its threads, on both sides of each limit.
SHAPES = [(1, 100), (16, 64), (16, 100), (2, 128), (33, 128), (1, 136), (9, 256), (5, 1152)]
SHAPES += [(17, 576), (1, 8192), (3, 8192), (16, 8184)]
SOME_SHAPES = [(16, 100), (33, 128), (5, 1152)]
every_sum_order = pytest.mark.parametrize(
    ("registry", "name", "model", "changes"),
    [
        case(CUDA, "", Cuda),
        case({**CUDA, "release": (2, 9)}, "", Cuda, version=(2, 9)),
        case(CDNA, "", Rocm, lanes=64),
        case(RDNA, "", Rocm, lanes=32),
        case({**CDNA, "release": (2, 8)}, "down_first", Rocm, lanes=64, version=(2, 8)),
        case({**CDNA, "release": (2, 10)}, "shared", Rocm, lanes=64, version=(2, 10)),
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
LAST_MAXIMUM = do.Reducer(-np.inf, *[lambda a, b: np.where(np.isnan(a) | (a > b), a, b)] * 2)


def vector_of(x):
    return 8 if x.element_size() == 2 else 4


# Each with what a model makes of fp32 rows, where a sum's thread takes that many at once.
SUMS = {
    "sum": (torch.sum, lambda model, rows, vector: model.reduce(rows, vector)),
    "mean": (torch.mean, lambda model, rows, vector: model.reduce(rows, vector) * do.factor(rows)),
    "vector_norm": (
        torch.linalg.vector_norm,
        lambda model, rows, vector: np.sqrt(model.reduce(rows, 4, do.SQUARES)),
    ),
}


def batches(randn, shapes):
    """At least six rows of each shape, of values whose sums must be rounded in any dtype."""
    for rows, width in shapes:
        yield from randn(-(-6 // rows), rows, width) ** 5 / 64


def signed_zeros(randn, rows, width):
    """The greatest of each row is a zero."""
    x = randn(rows, width)
    return torch.where(randn(rows, width) > 1, x * 0, -x.abs())


@every_sum_order
@pytest.mark.parametrize(
    ("reduction", "dtype", "shapes"),
    [
        ("mean", torch.float32, SOME_SHAPES),
        ("sum", torch.bfloat16, [(9, 256)]),
        ("vector_norm", torch.float32, [(6, 576)]),
        *thorough(
            ("mean", torch.float32, [*SHAPES, (1, 132), (16, 8188)]),
            ("mean", torch.bfloat16, SHAPES),
            ("sum", torch.float16, SHAPES),
            ("sum", torch.float32, SOME_SHAPES),
            ("vector_norm", torch.float32, SHAPES),
            ("vector_norm", torch.bfloat16, SOME_SHAPES),
        ),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_sums(registry, name, model, changes, reduction, shapes, device, randn):
    (function, modelled), registry = SUMS[reduction], only("sums", name, registry, device)
    for x in batches(randn, shapes):
        expected = modelled(model(**changes), x.float().cpu().numpy(), vector_of(x))
        found = recorded(functools.partial(function, dim=-1), x, registry)
        assert_same_bits(found[:, 0], torch.tensor(expected, device=device))


@every_sum_order
@pytest.mark.parametrize(
    ("keeps_last", "shapes"),
    [(False, [(16, 100), (9, 1152)]), *thorough((False, SHAPES), (True, SHAPES))],
    ids=["some", "first", "last"],
)
def test_which_zero_a_maximum_keeps(
    registry, name, model, changes, keeps_last, shapes, device, randn
):
    def rejection(question):
        return None if question[-1].keeps_last == keeps_last else "the other is wanted"

    registry, how = only("sums", name, registry, device), LAST_MAXIMUM if keeps_last else do.MAXIMUM
    for shape in shapes:
        x = signed_zeros(randn, *shape)
        expected = model(**changes).reduce(x.cpu().numpy(), 4, how)
        found = recorded(lambda x: x.amax(-1), x, registry, rejection=rejection)
        assert_same_bits(found[:, 0], torch.tensor(expected, device=device))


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


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_order")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", SUMS)
def test_cudas_model_sums_as_real_eager(reduction, randn):
    function, modelled = SUMS[reduction]
    for x in batches(randn, SHAPES):
        expected = modelled(Cuda(compat.RELEASE), x.float().cpu().numpy(), vector_of(x))
        assert_same_bits(torch.tensor(expected).to(x.dtype), function(x, dim=-1).cpu())


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_order")
def test_real_eager_keeps_the_first_or_the_last_of_equal_maxima(randn):
    batches = [signed_zeros(randn, *shape) for shape in SHAPES]
    reduce = Cuda(compat.RELEASE).reduce
    assert [x.amax(-1).signbit().tolist() for x in batches] in [
        [np.signbit(reduce(x.cpu().numpy(), 4, how)).tolist() for x in batches]
        for how in (do.MAXIMUM, LAST_MAXIMUM)
    ]
