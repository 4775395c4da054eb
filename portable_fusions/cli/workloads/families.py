"""How to call each family of diffusers' denoisers: its latents, and what conditions them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

PIXELS_PER_TOKEN, PIXELS_PER_LATENT = 16, 8
FRAMES_PER_LATENT = 4

Sample = Callable[..., torch.Tensor]
Inputs = tuple[torch.Tensor, dict[str, Any]]


@dataclass(frozen=True)
class Shape:
    side: int  # in tokens
    frames: int  # of latents
    text_tokens: int


@dataclass(frozen=True)
class Family:
    """``inputs(config, sample, shape)`` gives noise and the other arguments but the timestep,
    which runs from ``last_time`` down to zero. The rest is the usual work to give it."""

    class_name: str
    inputs: Callable[[Any, Sample, Shape], Inputs]
    last_time: float = 1.0
    size: int | None = 1024  # or the one that its config is for
    text_tokens: int = 512
    frames: int | None = None
    component: str = "transformer"  # its name in a pipeline


def _flux2(config: Any, sample: Sample, shape: Shape) -> Inputs:
    noise = sample(1, shape.side**2, config.in_channels)
    zero, across, along = map(torch.arange, (1, shape.side, shape.text_tokens))
    return noise, {
        "encoder_hidden_states": sample(1, shape.text_tokens, config.joint_attention_dim),
        "img_ids": torch.cartesian_prod(zero, across, across, zero).to(noise.device),
        "txt_ids": torch.cartesian_prod(zero, zero, zero, along).to(noise.device),
        "guidance": noise.new_full((1,), 4.0) if config.guidance_embeds else None,
    }


def _flux1(config: Any, sample: Sample, shape: Shape) -> Inputs:
    noise, conditions = _flux2(config, sample, shape)
    for ids in ("img_ids", "txt_ids"):
        conditions[ids] = conditions[ids][:, :3]
    return noise, {**conditions, "pooled_projections": sample(1, config.pooled_projection_dim)}


def _sd3(config: Any, sample: Sample, shape: Shape) -> Inputs:
    side = shape.side * config.patch_size
    return sample(1, config.in_channels, side, side), {
        "encoder_hidden_states": sample(1, shape.text_tokens, config.joint_attention_dim),
        "pooled_projections": sample(1, config.pooled_projection_dim),
    }


def _qwen_image(config: Any, sample: Sample, shape: Shape) -> Inputs:
    return sample(1, shape.side**2, config.in_channels), {
        "encoder_hidden_states": sample(1, shape.text_tokens, config.joint_attention_dim),
        "img_shapes": [[(1, shape.side, shape.side)]],
    }


def _wan(config: Any, sample: Sample, shape: Shape) -> Inputs:
    sides = (shape.side * patch for patch in config.patch_size[1:])
    return sample(1, config.in_channels, shape.frames, *sides), {
        "encoder_hidden_states": sample(1, shape.text_tokens, config.text_dim)
    }


def _unet(config: Any, sample: Sample, shape: Shape) -> Inputs:
    """A batch of two, as with guidance."""
    side = shape.side * PIXELS_PER_TOKEN // PIXELS_PER_LATENT
    noise, added = sample(2, config.in_channels, side, side), None
    if config.addition_embed_type == "text_time":
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        sizes = noise.new_full((2, 6), side * PIXELS_PER_LATENT)
        added = {"text_embeds": sample(2, width), "time_ids": sizes}
    text = sample(2, shape.text_tokens, config.cross_attention_dim)
    return noise, {"encoder_hidden_states": text, "added_cond_kwargs": added}


FLUX2 = Family("Flux2Transformer2DModel", _flux2)
FLUX1 = Family("FluxTransformer2DModel", _flux1)
SD3 = Family("SD3Transformer2DModel", _sd3, last_time=1000.0, text_tokens=333)
QWEN_IMAGE = Family("QwenImageTransformer2DModel", _qwen_image)
WAN = Family("WanTransformer3DModel", _wan, last_time=1000.0, size=640, frames=81)
UNET = Family("UNet2DConditionModel", _unet, 999.0, None, text_tokens=77, component="unet")
FAMILIES = {family.class_name: family for family in (FLUX2, FLUX1, SD3, QWEN_IMAGE, WAN, UNET)}
