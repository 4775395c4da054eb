"""Each vendor's registry as shipped, run on whichever device the suite has."""

import importlib

import pytest
import torch

import portable_fusions as pf
from portable_fusions import backends, dispatch
from portable_fusions.ops import OPS as ALL_OPS
from portable_fusions.ops import PUBLIC
from tests.support import eager_model
from tests.support.checks import DTYPES, OPS, arguments, assert_fused, assert_same_bits


def ladders_of(vendor):
    return importlib.import_module(backends.REGISTRIES[vendor]).BACKEND.ladders


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("vendor", ["rocm", "xpu"])
def test_rounding_by_bits_passes_the_gate(vendor, op, use_ladders, randn):
    use_ladders(**ladders_of(vendor))
    assert_fused(op, *arguments(op, randn, 2, 5, 512))


@pytest.mark.usefixtures("cuda_order")
def test_cuda_prefers_one_pass(use_ladders, randn):
    use_ladders(**ladders_of("cuda"))
    args = arguments(pf.layer_norm_modulate, randn, 2, 2, 2048)
    assert_fused(pf.layer_norm_modulate, *args, kernel="one_pass")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4, 188, 1156, 3072, 5248])
@pytest.mark.usefixtures("cuda_order")
def test_the_simulations_layer_norm_is_cudas(width, device, randn):
    x = randn(200, width).float() + 3
    _, mean, rstd = torch.native_layer_norm(x, [width], None, None, 1e-6)
    model = [torch.tensor(s, device=device) for s in eager_model.mean_and_variance(x.cpu().numpy())]
    assert_same_bits(model[0], mean[:, 0])
    assert_same_bits(torch.rsqrt(model[1] + 1e-6), rstd[:, 0])


@pytest.mark.parametrize(
    ("vendor", "dtype"), [("rocm", torch.float16), ("xpu", torch.bfloat16)], ids=str
)
def test_the_other_portable_kernels_pass_the_gate(vendor, use_ladders, randn):
    ladders = ladders_of(vendor)
    use_ladders(**ladders)
    for op in ALL_OPS:
        if op.name in ladders and PUBLIC.get(op) not in OPS:
            decision = dispatch.choose(op, *op.example(randn, 3, 256), None).decision
            assert decision.kernel is not None, decision.reason
