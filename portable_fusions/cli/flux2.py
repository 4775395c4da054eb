"""FLUX.2 for ``compare``: presets, checkpoints, and a seeded denoise."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions.cli.common import UsageError, sampler
from portable_fusions.device import Device

PIXELS_PER_TOKEN = 16


@dataclass(frozen=True)
class Preset:
    """A real architecture, and the image size and prompt length to run it at."""

    config: dict[str, Any]
    size: int = 1024
    text_tokens: int = 512


PRESETS = {
    "flux2-klein-4b": Preset(
        {
            "num_layers": 5,
            "num_single_layers": 20,
            "num_attention_heads": 24,
            "joint_attention_dim": 7680,
            "guidance_embeds": False,
        }
    ),
    "flux2-tiny": Preset(
        {
            "num_layers": 2,
            "num_single_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "axes_dims_rope": (8, 8, 8, 8),
            "in_channels": 16,
            "joint_attention_dim": 48,
            "guidance_embeds": False,
        },
        size=64,
        text_tokens=8,
    ),
}
CHECKPOINT = Preset({})
_KLEIN_NEEDS = 10 * 2**30  # bytes in a 16-bit dtype: 7.8 GB of weights, and the activations


def largest_preset(where: Device, dtype: torch.dtype) -> str:
    fits = (where.free_memory() or 0) >= _KLEIN_NEEDS * dtype.itemsize // 2
    return "flux2-klein-4b" if fits else "flux2-tiny"


def _unknown(name: str, why: str = "unknown model") -> UsageError:
    valid = f"{', '.join(PRESETS)}, or a FLUX.2 checkpoint's folder or hub id"
    return UsageError(f"{why} {name!r}; valid models: {valid}")


def check_name(name: str) -> None:
    """Refuse what can be neither a preset, a folder nor a hub id, before anything slow starts."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    if name not in PRESETS and not is_hub_id and not os.path.isdir(name):
        raise _unknown(name)


def _model_class() -> Any:
    try:
        return importlib.import_module("diffusers").Flux2Transformer2DModel
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"compare needs a diffusers with FLUX.2 ({error}): install the 'models' extra"
        ) from error


def build(name: str, where: Device, dtype: torch.dtype, seed: int) -> Any:
    """A preset with seeded random weights, or a checkpoint's transformer."""
    if name not in PRESETS:
        checkpoint = _load(name, dtype)
        if missing := [key for key, weight in checkpoint.named_parameters() if weight.is_meta]:
            raise UsageError(f"{name!r} lacks {len(missing)} weights, such as {missing[0]}")
        return checkpoint.to(where.handle).eval()
    kind = _model_class()  # imported out here, where tensors are real
    with torch.device("meta"):
        model = kind(**PRESETS[name].config)
    torch.nn.Module.to(model, dtype).to_empty(device=where.handle)
    generator = torch.Generator(where.handle).manual_seed(seed)
    for weight in model.requires_grad_(False).parameters():
        # Matrices keep the activations' scale; the vectors are norm weights, which lie near one.
        mean, std = (0.0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else (1.0, 0.1)
        weight.normal_(mean, std, generator=generator)
    return model.eval()


def _load(name: str, dtype: torch.dtype) -> Any:
    kind = _model_class()
    errors = []
    for subfolder in ("transformer", None):  # a pipeline's repository, or a bare transformer's
        try:
            config = kind.load_config(name, subfolder=subfolder)
            if not isinstance(config, dict) or config.get("_class_name") != kind.__name__:
                raise _unknown(name, f"no {kind.__name__} in")
            return kind.from_pretrained(name, subfolder=subfolder, torch_dtype=dtype)
        except (OSError, TypeError, ValueError) as error:
            errors.append(str(error).strip().partition("\n")[0])
    raise _unknown(name, f"{' '.join(dict.fromkeys(errors))} Cannot load")


def denoiser(
    model: Any, where: Device, *, size: int, text_tokens: int, steps: int, seed: int
) -> Callable[[Any], torch.Tensor]:
    """A function that takes seeded noise to latents with a model of this one's configuration.

    The prompt embedding is seeded noise too, and the steps are Euler's, evenly spaced.
    """
    sample = sampler(where, model.dtype, seed)
    side = size // PIXELS_PER_TOKEN
    noise = sample(1, side * side, model.config.in_channels)
    zero, across, along = torch.arange(1), torch.arange(side), torch.arange(text_tokens)
    conditions = {
        "encoder_hidden_states": sample(1, text_tokens, model.config.joint_attention_dim),
        "img_ids": torch.cartesian_prod(zero, across, across, zero).to(where.handle),
        "txt_ids": torch.cartesian_prod(zero, zero, zero, along).to(where.handle),
        "guidance": noise.new_full((1,), 4.0) if model.config.guidance_embeds else None,
    }
    times = torch.linspace(1, 0, steps + 1)[:-1, None].to(noise)

    @torch.no_grad()
    def denoise(contender: Any) -> torch.Tensor:
        latents = noise
        for time in times:
            velocity = contender(latents, timestep=time, return_dict=False, **conditions)[0]
            latents = latents - velocity / steps
        return latents

    return denoise
