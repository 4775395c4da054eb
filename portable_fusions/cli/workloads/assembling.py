"""Whole pipelines around a preset's model, with seeded text encoders and VAEs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from portable_fusions.cli.common import DTYPES_BY_NAME
from portable_fusions.cli.workloads import loading
from portable_fusions.cli.workloads.presets import PRESETS
from portable_fusions.cli.workloads.workload import Job, Workload

Assembled = tuple[Any, dict[str, Any]]  # a pipeline, and the options of a call

_CLIP_SIZES = "hidden_size", "num_hidden_layers", "num_attention_heads", "hidden_act"
_CLIP_L, _CLIP_G = (768, 12, 12, "quick_gelu"), (1280, 32, 20, "gelu")


def _seeded(job: Job, work: Workload, construct: Callable[[], Any]) -> Any:
    return loading.seeded(construct, work.device, DTYPES_BY_NAME[job.dtype], job.seed)


def _vae(job: Job, work: Workload, kind: str, channels: int) -> Any:
    is_tiny = PRESETS[job.model].tiny
    config = {
        "block_out_channels": (32,) * 4 if is_tiny else (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 1 if is_tiny else 2,
        "latent_channels": channels,
    }
    return _seeded(job, work, lambda: loading.imported(kind)(**config))


def _klein(job: Job, work: Workload) -> Assembled:
    config, is_tiny = work.model.config, PRESETS[job.model].tiny
    layers = (1, 2, 3) if is_tiny else (9, 18, 27)  # whose states make the prompt's embedding
    small = {"hidden_size": config.joint_attention_dim // 3, "num_hidden_layers": 4}
    name, changes = ("qwen3-tiny", small) if is_tiny else ("qwen3-4b", {})
    dtype = DTYPES_BY_NAME[job.dtype]
    encoder = loading.build_language_model(name, work.device, dtype, job.seed, **changes)
    vae = _vae(job, work, "AutoencoderKLFlux2", config.in_channels // 4)
    scheduler = loading.imported("FlowMatchEulerDiscreteScheduler")()
    pipeline = loading.imported("Flux2KleinPipeline")(
        scheduler, vae, encoder, _byte_tokenizer(), work.model, is_distilled=True
    )
    return pipeline, {
        "guidance_scale": 1.0,
        "max_sequence_length": max(work.text_tokens, 32),
        "text_encoder_out_layers": layers,
    }


def _clip(job: Job, work: Workload, kind: str, sizes: tuple[Any, ...]) -> Any:
    if PRESETS[job.model].tiny:
        sizes = 16, 2, 2, sizes[-1]
    config = loading.imported("CLIPTextConfig", "transformers")(
        **dict(zip(_CLIP_SIZES, sizes, strict=True)),
        intermediate_size=4 * sizes[0],
        projection_dim=sizes[0],
    )
    return _seeded(job, work, lambda: loading.imported(kind, "transformers")(config))


def _stable_diffusion(job: Job, work: Workload) -> Assembled:
    tokenizer = _byte_tokenizer(model_max_length=77)
    parts = {
        "vae": _vae(job, work, "AutoencoderKL", work.model.config.in_channels),
        "text_encoder": _clip(job, work, "CLIPTextModel", _CLIP_L),
        "tokenizer": tokenizer,
        "unet": work.model,
        "scheduler": loading.imported("EulerDiscreteScheduler")(steps_offset=1),
    }
    if not work.model.config.addition_embed_type:
        absent = {"safety_checker": None, "feature_extractor": None}
        kind = loading.imported("StableDiffusionPipeline")
        return kind(**parts, **absent, requires_safety_checker=False), {}
    parts["text_encoder_2"] = _clip(job, work, "CLIPTextModelWithProjection", _CLIP_G)
    kind = loading.imported("StableDiffusionXLPipeline")
    return kind(**parts, tokenizer_2=tokenizer, add_watermarker=False), {}


def _byte_tokenizer(**options: Any) -> Any:
    byte_level = loading.imported("ByteLevel", "tokenizers.pre_tokenizers")
    vocabulary = {letter: i for i, letter in enumerate(sorted(byte_level.alphabet()))}
    model = loading.imported("BPE", "tokenizers.models")(vocabulary, [])
    tokenizer = loading.imported("Tokenizer", "tokenizers")(model)
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    return loading.imported("PreTrainedTokenizerFast", "transformers")(
        tokenizer_object=tokenizer,
        pad_token="~",
        chat_template="{{ messages[0].content }}",
        **options,
    )


BY_PRESET = {
    **dict.fromkeys(("flux2-klein-4b", "flux2-tiny"), _klein),
    **dict.fromkeys(("sd1.5", "sd1.5-tiny", "sdxl", "sdxl-tiny"), _stable_diffusion),
}
