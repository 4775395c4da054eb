"""The architectures that ``compare`` can build, as their published checkpoints configure them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from portable_fusions.cli.workloads import families
from portable_fusions.cli.workloads.families import FLUX1, FLUX2, QWEN_IMAGE, SD3, UNET, WAN


@dataclass(frozen=True)
class Preset:
    """A family's class with these changes to its defaults. A ``tiny`` one is sized for a CPU."""

    family: families.Family
    config: dict[str, Any]
    tiny: bool = False


def _real(family: families.Family, **config: Any) -> Preset:
    return Preset(family, config)


def _tiny(family: families.Family, **config: Any) -> Preset:
    small = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32}
    return Preset(family, {**small, **config}, tiny=True)


_SD35 = {"qk_norm": "rms_norm", "pos_embed_max_size": 192}
_TINY_FLUX = {"num_single_layers": 2, "in_channels": 16, "joint_attention_dim": 48}
_PLAIN, _CROSS = ("DownBlock2D", "UpBlock2D"), ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D")
_XL = {"use_linear_projection": True, "addition_embed_type": "text_time", "sample_size": 128}
_TINY_UNET = {"block_out_channels": (32, 32), "layers_per_block": 1, "norm_num_groups": 8}


def _levels(*kinds: tuple[str, str]) -> dict[str, Any]:
    down, up = zip(*kinds, strict=True)
    return {"down_block_types": down, "up_block_types": up[::-1]}


# fmt: off
PRESETS = {
    "flux2-klein-4b": _real(FLUX2, num_layers=5, num_single_layers=20, num_attention_heads=24,
                            joint_attention_dim=7680, guidance_embeds=False),
    "flux2-tiny": _tiny(FLUX2, **_TINY_FLUX, axes_dims_rope=(8, 8, 8, 8), guidance_embeds=False),
    "flux2-dev": _real(FLUX2),
    "flux1-dev": _real(FLUX1, guidance_embeds=True),
    "flux1-tiny": _tiny(FLUX1, **_TINY_FLUX, axes_dims_rope=(8, 12, 12), pooled_projection_dim=16),
    "sd3.5-large": _real(SD3, **_SD35, num_layers=38, num_attention_heads=38,
                         caption_projection_dim=2432),
    "sd3.5-medium": _real(SD3, **_SD35 | {"pos_embed_max_size": 384}, num_layers=24,
                          num_attention_heads=24, caption_projection_dim=1536,
                          dual_attention_layers=tuple(range(13))),
    "sd3.5-tiny": _tiny(SD3, **_SD35, num_layers=3, caption_projection_dim=64,
                        joint_attention_dim=48, pooled_projection_dim=16,
                        dual_attention_layers=(0,)),
    "qwen-image": _real(QWEN_IMAGE),
    "qwen-image-tiny": _tiny(QWEN_IMAGE, joint_attention_dim=48, axes_dims_rope=(8, 12, 12)),
    "wan2.1-14b": _real(WAN),
    "wan2.1-1.3b": _real(WAN, num_layers=30, num_attention_heads=12, ffn_dim=8960),
    "wan-tiny": _tiny(WAN, text_dim=48, ffn_dim=128),
    "sd1.5": _real(UNET, sample_size=64, cross_attention_dim=768),
    "sd1.5-tiny": Preset(UNET, {**_TINY_UNET, **_levels(_CROSS, _PLAIN), "sample_size": 64,
                                "cross_attention_dim": 16, "attention_head_dim": 2}, tiny=True),
    "sdxl": _real(UNET, **_XL, **_levels(_PLAIN, _CROSS, _CROSS), cross_attention_dim=2048,
                  block_out_channels=(320, 640, 1280), transformer_layers_per_block=(1, 2, 10),
                  attention_head_dim=(5, 10, 20), addition_time_embed_dim=256,
                  projection_class_embeddings_input_dim=2816),
    "sdxl-tiny": Preset(UNET, {**_TINY_UNET, **_XL, **_levels(_PLAIN, _CROSS),
                               "cross_attention_dim": 32, "attention_head_dim": 2,
                               "addition_time_embed_dim": 8,
                               "projection_class_embeddings_input_dim": 64}, tiny=True),
}
# fmt: on


@dataclass(frozen=True)
class LanguagePreset:
    """transformers' configuration of this ``model_type``, with these changes to its defaults."""

    model_type: str
    config: dict[str, Any]
    tiny: bool = False


def _decoder(model_type: str, sizes: tuple[int, ...], **config: Any) -> LanguagePreset:
    return LanguagePreset(model_type, dict(zip(_SIZES, sizes, strict=True), **config))


def _tiny_decoder(model_type: str, **config: Any) -> LanguagePreset:
    sizes = dict(zip(_SIZES, (2, 64, 96, 4, 2, 16, 256), strict=True))
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return LanguagePreset(model_type, {**sizes, **tokens, **config}, tiny=True)


def _rope(theta: float, **others: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **others}}


_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_TIED = {"tie_word_embeddings": True}

# fmt: off
LANGUAGE_PRESETS = {
    "llama3-8b": _decoder("llama", (32, 4096, 14336, 32, 8, 128, 128256), **_rope(5e5),
                          rms_norm_eps=1e-5, max_position_embeddings=8192),
    "llama-tiny": _tiny_decoder("llama"),
    "mistral-7b": _decoder("mistral", (32, 4096, 14336, 32, 8, 128, 32000), rms_norm_eps=1e-5),
    "mistral-tiny": _tiny_decoder("mistral", sliding_window=6),
    "qwen2-0.5b": _decoder("qwen2", (24, 896, 4864, 14, 2, 64, 151936), **_rope(1e6), **_TIED),
    "qwen2-tiny": _tiny_decoder("qwen2"),
    "qwen3-0.6b": _decoder("qwen3", (28, 1024, 3072, 16, 8, 128, 151936), **_rope(1e6), **_TIED),
    "qwen3-4b": _decoder("qwen3", (36, 2560, 9728, 32, 8, 128, 151936), **_rope(1e6), **_TIED),
    "qwen3-tiny": _tiny_decoder("qwen3"),
    "gemma2-2b": _decoder("gemma2", (26, 2304, 9216, 8, 4, 256, 256000)),
    "gemma2-tiny": _tiny_decoder("gemma2", sliding_window=6),
    "gemma3-1b": _decoder("gemma3_text", (26, 1152, 6912, 4, 1, 256, 262144), sliding_window=512),
    "gemma3-tiny": _tiny_decoder("gemma3_text", sliding_window=6),
    "phi3-mini": _decoder("phi3", (32, 3072, 8192, 32, 32, 96, 32064), sliding_window=2047),
    "phi3-tiny": _tiny_decoder("phi3", **_rope(1e4, partial_rotary_factor=0.75)),
}
# fmt: on
ALL_PRESETS = (*PRESETS, *LANGUAGE_PRESETS)
