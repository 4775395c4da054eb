"""VAEs and UNets, by each way that people call them."""

import copy
import functools

import diffusers
import pytest
import torch
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0

import portable_fusions as pf
from portable_fusions import device as devices
from portable_fusions.cli.workloads import loading
from portable_fusions.cli.workloads.presets import PRESETS
from portable_fusions.compiler import convolutions
from tests.support.checks import assert_identical, counts

pytestmark = pytest.mark.usefixtures("unprobed", "cuda_order")
thorough = pytest.mark.thorough

KL = functools.partial(
    diffusers.AutoencoderKL,
    block_out_channels=(16, 32),
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
    norm_num_groups=4,
    sample_size=16,
)
CAUSAL = {"base_dim": 8, "dim_mult": [1, 2], "temperal_downsample": [True], "num_res_blocks": 1}


@pytest.fixture
def build(device, dtype, monkeypatch):
    monkeypatch.setattr(convolutions, "FEWEST_RESULTS", 1)
    return lambda construct: loading.seeded(construct, devices.of(device), dtype, 0)


@torch.no_grad()
def kernels(model, call, calls=3):
    """Those that a patched copy runs. Each call must equal eager's."""
    expected, patched = call(model), pf.patch(copy.deepcopy(model))
    for _ in range(calls):
        assert_identical(call(patched), expected)
    assert pf.report(patched).to_dict()["share"] > 0.8
    return {kernel for _, kernel, _ in counts(patched)}


def test_decoding(build, randn):
    z = randn(1, 4, 8, 6)
    made = kernels(build(KL), lambda vae: vae.decode(z).sample)
    assert {"group_norm_threads", "addcmul_silu", "add_div"} <= made


@thorough
def test_encoding_at_an_odd_size(build, randn):
    x = randn(3, 3, 25, 19)
    assert "addcmul_silu" in kernels(build(KL), lambda vae: vae.encode(x).latent_dist.parameters)


@thorough
def test_tiling_and_slicing(build, randn):
    vae, z = build(KL), randn(2, 4, 10, 8)
    vae.enable_tiling()
    vae.enable_slicing()
    assert "addcmul_silu" in kernels(vae, lambda vae: vae.decode(z).sample, calls=2)


@thorough
@pytest.mark.parametrize("dtype", [torch.float16], ids=str)
def test_a_vae_that_is_upcast_for_each_call(build, randn):
    def call(vae):
        image = vae.to(torch.float32).decode(z).sample
        vae.to(torch.float16)
        return image

    z = randn(1, 4, 6, 6).float()
    assert "addcmul_silu" in kernels(build(KL), call)


@thorough
@pytest.mark.parametrize(("kind", "frames"), [("Wan", 3), ("QwenImage", 1)])
def test_a_causal_vae_and_its_caches(kind, frames, build, randn):
    vae = build(lambda: getattr(diffusers, f"AutoencoderKL{kind}")(**CAUSAL))
    z = randn(1, 16, frames, 4, 4)
    assert "norm" in kernels(vae, lambda vae: vae.decode(z).sample)


@thorough
def test_a_unet_with_a_controlnet_and_an_image_prompt(build, randn):
    config = PRESETS["sd1.5-tiny"].config
    unet = build(lambda: diffusers.UNet2DConditionModel(**config))
    unet.set_attn_processor(
        {
            name: build(lambda: IPAdapterAttnProcessor2_0(32, 16)) if ".attn2." in name else own
            for name, own in unet.attn_processors.items()
        }
    )
    own = {
        key: each for key, each in config.items() if key not in ("up_block_types", "sample_size")
    }
    control = build(
        lambda: diffusers.ControlNetModel(**own, conditioning_embedding_out_channels=(8, 8))
    )
    x, text, image, hint = (
        randn(1, 4, 8, 8),
        randn(1, 5, 16),
        randn(1, 1, 4, 16),
        randn(1, 3, 16, 16),
    )

    def call(both):
        down, middle = both["control"](x, 500, text, hint, return_dict=False)
        added = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return both["unet"](x, 500, (text, [image]), **added).sample

    made = kernels(torch.nn.ModuleDict({"unet": unet, "control": control}), call, calls=2)
    assert {"addcmul_silu", "gelu_mul"} <= made
