"""VAEs at full depth, on an image of 1024 x 1024 or 17 frames of 480 x 832."""

from typing import Any

from benchmarks.zoo.building import Builder, Built, entry


def _kl(make: Builder, name: Any, channels: Any, **more: Any) -> Any:
    widths = make.size((128, 256, 512, 512), (32, 32))
    model = make.diffusers(
        name,
        block_out_channels=widths,
        layers_per_block=make.size(2, 1),
        latent_channels=channels,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        norm_num_groups=make.size(32, 8),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        sample_size=1024,
        **more,
    )
    z = make.randn(1, channels, make.size(128, 8), make.size(128, 8))
    return model, lambda: model.decode(z).sample


@entry("vae-kl")
def vae_kl(make: Builder) -> Built:
    return _kl(make, "AutoencoderKL", 16, use_quant_conv=False, use_post_quant_conv=False)


@entry("vae-flux2")
def vae_flux2(make: Builder) -> Built:
    return _kl(make, "AutoencoderKLFlux2", 32)


def _causal_vae(make: Builder, name: Any, real: Any, tiny: Any) -> Any:
    model = make.diffusers(name, **make.size({}, {"base_dim": 8, "num_res_blocks": 1}))
    z = make.randn(1, 16, *make.size(real, tiny))
    return model, lambda: model.decode(z).sample


@entry("vae-wan")  # 17 frames
def vae_wan(make: Builder) -> Built:
    return _causal_vae(make, "AutoencoderKLWan", (5, 60, 104), (2, 2, 2))


@entry("vae-qwen-image")
def vae_qwen_image(make: Builder) -> Built:
    return _causal_vae(make, "AutoencoderKLQwenImage", (1, 128, 128), (1, 2, 2))


def _encoding(make: Builder, decoding: Any, *shape: Any) -> Any:
    model, _ = decoding(make)
    x = make.randn(1, 3, *shape, make.size(1024, 16), make.size(1024, 16))
    return model, lambda: model.encode(x).latent_dist.parameters


@entry("vae-kl-encode")
def vae_kl_encode(make: Builder) -> Built:
    return _encoding(make, vae_kl)


@entry("vae-qwen-image-encode")
def vae_qwen_image_encode(make: Builder) -> Built:
    return _encoding(make, vae_qwen_image, 1)
