"""``compare --prompt``: a whole pipeline, eager and then patched, from the prompt to a PNG."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from portable_fusions import patch, report
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError
from portable_fusions.cli.workloads import loading
from portable_fusions.cli.workloads.presets import PRESETS
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.device import is_out_of_memory
from portable_fusions.spec import first_line

DEFAULT_PROMPT = "a lighthouse at dusk"
_KLEINS = ("flux2-klein-4b", "flux2-tiny")
_ENCODER_LAYERS = (1, 2, 3)  # whose states make the prompt's embedding


def check(name: str, prompt: str | None, folder: str | None) -> None:
    """Refuse, before anything slow starts, what can give no image or take none."""
    if name in PRESETS and name not in _KLEINS:
        raise UsageError(f"{name!r} has no pipeline: use {', '.join(_KLEINS)} or a checkpoint")
    try:
        (prompt or "").encode()
    except UnicodeError:
        raise UsageError("--prompt is not valid UTF-8") from None
    if folder is not None:
        _save({}, folder)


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
    files = {} if folder is None else _save(images, folder)
    return {
        "prompt": prompt,
        "identical": images["eager"] == images["patched"],
        "fused": report(pipeline).to_dict()["fused"] - before,
        **{
            label: {"sha256": hashlib.sha256(data).hexdigest(), "file": files.get(label)}
            for label, data in images.items()
        },
    }


def _save(images: dict[str, bytes], folder: str) -> dict[str, str]:
    """Write both images or neither. With none, only find out whether they could be written."""
    files = {label: Path(folder, f"{label}.png") for label in ("eager", "patched")}
    missing = [path for path in files["eager"].parents if not os.path.lexists(path)]
    try:
        os.makedirs(folder, exist_ok=True)
        if any(file.is_dir() for file in files.values()):
            raise IsADirectoryError(0, "a folder there has an image's name")
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for label, data in images.items():
                Path(staging, label).write_bytes(data)
            for label in images:
                os.replace(Path(staging, label), files[label])
    except OSError as error:
        raise UsageError(f"cannot save images in {folder!r}: {error.strerror}") from error
    finally:
        for path in missing:
            with contextlib.suppress(OSError):  # it holds the images, or was never made
                path.rmdir()
    return {label: str(files[label]) for label in images}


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
