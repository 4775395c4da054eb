"""``compare --prompt``: a whole pipeline, eager and then patched, from the prompt to a PNG."""

from __future__ import annotations

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import torch

from portable_fusions import patch, report
from portable_fusions.cli import loading
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError
from portable_fusions.cli.presets import PRESETS
from portable_fusions.cli.workload import Job, Workload
from portable_fusions.device import is_out_of_memory
from portable_fusions.spec import first_line

DEFAULT_PROMPT = "a lighthouse at dusk"
_KLEINS = ("flux2-klein-4b", "flux2-tiny")
_ENCODER_LAYERS = (1, 2, 3)  # whose states make the prompt's embedding


def check(name: str, folder: str | None) -> None:
    """Refuse, before anything slow starts, what can give no image or take none."""
    if name in PRESETS and name not in _KLEINS:
        raise UsageError(f"{name!r} has no pipeline: use {', '.join(_KLEINS)} or a checkpoint")
    if folder is not None:
        nearest = next(p for p in (Path(folder), *Path(folder).parents) if os.path.lexists(p))
        if not folder or not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"cannot save images in {folder!r}: it is not a writable folder")
        for path in (Path(folder, f"{label}.png") for label in ("eager", "patched")):
            if path.is_dir():
                raise UsageError(f"cannot save an image as {str(path)!r}: it is a folder")


def run(
    job: Job, work: Workload, patched: Any, steps: int, prompt: str, folder: str | None
) -> dict[str, Any]:
    """``patched`` is the patched twin of the workload's transformer."""
    pipeline, options = _seeded(job, work) if job.model in PRESETS else (_loaded(job, work), {})
    pipeline.to(work.device.handle).set_progress_bar_config(disable=True)
    options.update(prompt=prompt, height=work.size, width=work.size, num_inference_steps=steps)

    def png() -> bytes:
        file = io.BytesIO()
        [image] = pipeline(**options, generator=torch.Generator().manual_seed(job.seed)).images
        image.save(file, "PNG")
        return file.getvalue()

    try:
        images = {"eager": png()}
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(f"the eager pipeline gives no image: {first_line(error)}") from error
    pipeline.transformer = patched
    before = report(patch(pipeline)).to_dict()["fused"]
    images["patched"] = png()
    files = {} if folder is None else _save(images, Path(folder))
    return {
        "prompt": prompt,
        "identical": images["eager"] == images["patched"],
        "fused": report(pipeline).to_dict()["fused"] - before,
        **{
            label: {"sha256": hashlib.sha256(data).hexdigest(), "file": files.get(label)}
            for label, data in images.items()
        },
    }


def _save(images: dict[str, bytes], folder: Path) -> dict[str, str]:
    files = {label: folder / f"{label}.png" for label in images}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for label, file in files.items():
            file.write_bytes(images[label])
    except OSError as error:
        raise UsageError(f"cannot save images in {str(folder)!r}: {error.strerror}") from error
    return {label: str(file) for label, file in files.items()}


def _loaded(job: Job, work: Workload) -> Any:
    try:
        return loading.imported("DiffusionPipeline").from_pretrained(
            job.model, transformer=work.model, torch_dtype=DTYPES_BY_NAME[job.dtype]
        )
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"{job.model!r} holds no whole pipeline: {first_line(error)}") from error


def _seeded(job: Job, work: Workload) -> tuple[Any, dict[str, Any]]:
    """Klein's pipeline around the transformer, with a small text encoder and a small VAE."""
    dtype, config = DTYPES_BY_NAME[job.dtype], work.model.config
    width = config.joint_attention_dim // len(_ENCODER_LAYERS)
    sizes = {"hidden_size": width, "num_hidden_layers": len(_ENCODER_LAYERS) + 1}
    encoder = loading.build_language_model("qwen3-tiny", work.device, dtype, job.seed, **sizes)
    vae = loading.seeded(
        lambda: loading.imported("AutoencoderKLFlux2")(
            block_out_channels=(32,) * 4,
            layers_per_block=1,
            latent_channels=config.in_channels // 4,
        ),
        *(work.device, dtype, job.seed),
    )
    scheduler = loading.imported("FlowMatchEulerDiscreteScheduler")()
    pipeline = loading.imported("Flux2KleinPipeline")(
        scheduler, vae, encoder, _byte_tokenizer(), work.model, is_distilled=True
    )
    return pipeline, {
        "guidance_scale": 1.0,
        "max_sequence_length": max(work.text_tokens, 32),
        "text_encoder_out_layers": _ENCODER_LAYERS,
    }


def _byte_tokenizer() -> Any:
    byte_level = loading.imported("ByteLevel", "tokenizers.pre_tokenizers")
    vocabulary = {letter: i for i, letter in enumerate(sorted(byte_level.alphabet()))}
    model = loading.imported("BPE", "tokenizers.models")(vocabulary, [])
    tokenizer = loading.imported("Tokenizer", "tokenizers")(model)
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    return loading.imported("PreTrainedTokenizerFast", "transformers")(
        tokenizer_object=tokenizer, pad_token="~", chat_template="{{ messages[0].content }}"
    )
