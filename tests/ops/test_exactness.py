"""Each op equals its eager expression, and a kernel did the work."""

import pytest
import torch

import portable_fusions as pf
from tests.support.checks import (
    DTYPES,
    OPS,
    arguments,
    assert_eager,
    assert_fused,
    assert_same_bits,
    thorough,
)
from tests.support.passes import assert_one_pass, assert_partly_fused, made_by

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_op = pytest.mark.parametrize("op", OPS)


@every_op
@pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(*DTYPES[1:])], ids=str)
def test_typical_call(op, randn):
    args = arguments(op, randn, 2, 19, 512)
    before = [arg.clone() for arg in args]
    for _ in range(2):  # the second call finds its plan
        assert_fused(op, *args)
    for arg, original in zip(args, before, strict=True):
        assert_same_bits(arg, original)


@pytest.mark.parametrize("dtype", [DTYPES[0], *thorough(DTYPES[1])], ids=str)
@pytest.mark.usefixtures("unprobed")
def test_all_65536_gate_values(device, dtype, randn):
    gate = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(128, 512)
    for up in (torch.ones_like(gate), randn(128, 512)):
        assert_fused(pf.swiglu, gate, up)
        assert_fused(pf.packed_swiglu, torch.cat([gate, up], -1))
        assert_fused(pf.gated_residual, randn(128, 512), gate, up)
        assert_fused(pf.layer_norm_modulate, randn(128, 512), gate, up)


@every_op
@every_dtype
@pytest.mark.usefixtures("unprobed")
def test_special_values(op, device, dtype):
    info = torch.finfo(dtype)
    edges = [0.0, info.tiny / 8, info.tiny, 1.0, 88.0, info.max, torch.inf, torch.nan]
    values = torch.tensor(edges + [-edge for edge in edges], dtype=dtype, device=device)
    generator = torch.Generator().manual_seed(0)

    def make(*shape):
        return values[torch.randint(len(values), shape, generator=generator)]

    assert_fused(op, *arguments(op, make, 8, 8, 512))


@every_dtype
@pytest.mark.parametrize("eps", [1e-6, 1e-5, 0])
@pytest.mark.usefixtures("unprobed")
def test_layer_norm_of_awkward_rows(eps, dtype, randn):
    x = randn(12, 512)
    x[0], x[1], x[2] = 0.0, -0.0, 3.7
    x[3, 100] = 10_000
    x[4:8] *= torch.finfo(dtype).tiny / 16
    x[8] *= torch.finfo(dtype).tiny ** 0.5 / 16
    x[9, 5], x[10, 511] = torch.inf, torch.nan
    assert_fused(pf.layer_norm_modulate, x, randn(512), torch.zeros_like(x[0]).neg(), eps=eps)


# 164 and 188 are counts whose reciprocal does not multiply back to one.
@pytest.mark.parametrize("width", [164, *thorough(4, 36, 188, 516, 1152, 3072, 5248, 6148, 16384)])
@pytest.mark.usefixtures("cuda_order")
def test_one_pass_takes_any_multiple_of_four(width, randn):
    x = randn(3, 5, width) + 2
    for modulation in [(3, 1, width), (3, 5, width), (1, 5, width), (width,)]:
        scale, shift = randn(*modulation), randn(*modulation)
        assert_one_pass(made_by(pf.layer_norm_modulate, x, scale, shift))


@pytest.mark.parametrize(
    ("width", "why"), [(1, "from 2"), (4098, "multiple of 4"), (16388, "to 16384")]
)
@pytest.mark.usefixtures("cuda_order", "unprobed")
def test_other_widths_take_two_passes(width, why, randn):
    args = arguments(pf.layer_norm_modulate, randn, 2, 3, width)
    assert_partly_fused(made_by(pf.layer_norm_modulate, *args), because=why)


@every_op
@pytest.mark.parametrize("shape", [(0, 512), (2, 0, 512)])
def test_empty_input_launches_nothing(op, shape, randn):
    assert_eager(op, *arguments(op, randn, *shape), because="empty")


@every_op
@pytest.mark.parametrize("shape", [(1,), (5, 1), (512,), (2, 3, 2, 7)])
@pytest.mark.usefixtures("unprobed")
def test_tiny_and_odd_shapes(op, shape, randn):
    assert_fused(op, *arguments(op, randn, *shape))


@pytest.mark.gpu
@every_op
@every_dtype
@pytest.mark.parametrize("width", [3072, 4096, 6144])
def test_4608_tokens(op, width, randn):
    args = arguments(op, randn, 1, 4608, width)
    assert "verified identical" in assert_fused(op, *args)
    assert_fused(op, *arguments(op, lambda *shape: randn(*shape) * 3 + 1, 1, 4608, width))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32], ids=str)
@pytest.mark.usefixtures("cuda_order")
def test_one_pass_in_fp32_over_many_widths(randn):
    for width in [*range(8, 1100, 148), 2432, 3840, 5248, 16380]:
        args = arguments(pf.layer_norm_modulate, randn, 2, 300, width)
        assert_one_pass(made_by(pf.layer_norm_modulate, *args))
