"""The architectures that ``compare`` can build, as their published checkpoints configure them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from portable_fusions.cli import families
from portable_fusions.cli.families import FLUX1, FLUX2, QWEN_IMAGE, SD3, WAN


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
}
# fmt: on
