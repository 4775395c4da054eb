"""``compare`` for any other checkpoint: one call, by the class that its own config names."""

from __future__ import annotations

import argparse
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console

from portable_fusions import compare, patch
from portable_fusions.cli import common, display
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError
from portable_fusions.cli.workloads import loading, pipeline
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.runtime import modes
from portable_fusions.spec import first_line

OPTIONS = ()
_TOKENS, _DECODED, _SAMPLES, _STEPS = 128, 16, 16_000, 4
_ADVICE = "call pf.compare(model, *args, **kwargs) with inputs of your own"

Sample = Callable[..., torch.Tensor]


def run(arguments: argparse.Namespace, name: str, where: Device, mode: str) -> dict[str, Any]:
    if arguments.blocks:
        raise UsageError(f"--blocks is for diffusion and language models, and {name!r} is neither")
    dtype, seed = DTYPES_BY_NAME[arguments.dtype], arguments.seed
    with common.memory_advice(f"{where} has too little free memory for {name}"), modes.mode(mode):
        for _ in display.progress([name], f"Comparing {name} on {where}"):
            model = loading.load_as_named(name, dtype).to(where.handle)
            kind, inputs = type(model).__name__, _inputs(model, where, dtype, seed)
            found = compare(patch(model, graphs=arguments.graphs), **inputs)
    return {
        "class": kind,
        "inputs": {key: [*x.shape] if torch.is_tensor(x) else None for key, x in inputs.items()},
        "graphs": arguments.graphs,
        **{key: getattr(found, key) for key in ("identical", "repeatable", "finite", "speedup")},
        "eager": {"call_ms": found.eager_ms},
        "patched": {"call_ms": found.patched_ms},
        "report": found.report.to_dict(),
    }


def _inputs(model: Any, where: Device, dtype: torch.dtype, seed: int) -> dict[str, Any]:
    """By the names of its arguments, and the sizes in its config. Eager must take them."""
    sample, is_module = common.sampler(where, dtype, seed), isinstance(model, torch.nn.Module)
    names = inspect.signature(model.forward if is_module else model.__call__).parameters
    try:
        if not is_module:
            model.set_progress_bar_config(disable=True)
            offered = {"prompt": pipeline.DEFAULT_PROMPT, "num_inference_steps": _STEPS}
        elif hasattr(model, "main_input_name"):
            offered = _for_transformers(model, sample)
        else:
            side = model.config.sample_size
            shape = [side] * 2 if isinstance(side, int) else side
            offered = {"sample": sample(1, model.config.in_channels, *shape), "timestep": 500}
        inputs = {key: each for key, each in offered.items() if key in names}
        with torch.no_grad():
            model(**inputs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        advice = f"try --dtype fp32, or {_ADVICE}" if "BFloat16" in cause else _ADVICE
        raise UsageError(
            f"cannot make inputs for a {type(model).__name__} ({cause}): {advice}"
        ) from error
    return inputs


def _for_transformers(model: Any, sample: Sample) -> dict[str, Any]:
    config, main, found = model.config, model.main_input_name, dict[str, Any]()
    text, vision = config.get_text_config(), getattr(config, "vision_config", config)

    def tokens(count: int) -> Any:
        most = min(count, getattr(text, "max_position_embeddings", count + 2) - 2)
        return (sample(2, most).float().abs() * 1e4).long() % text.vocab_size

    if main == "input_ids" or vision is not config:
        found["input_ids"] = tokens(_TOKENS)
    if main == "pixel_values" or (vision is not config and not model.can_generate()):
        side = getattr(vision, "image_size", 224)
        shape = [side] * 2 if isinstance(side, int) else side
        found["pixel_values"] = sample(2, getattr(vision, "num_channels", 3), *shape)
    if main == "input_features":
        found[main] = sample(2, config.num_mel_bins, 2 * config.max_source_positions)
    if main == "input_values":
        found[main] = sample(2, _SAMPLES)
    with contextlib.suppress(AttributeError):  # its decoder takes no tokens
        found |= {"decoder_input_ids": tokens(_DECODED)} if config.is_encoder_decoder else {}
    return found


def show(document: dict[str, Any], console: Console) -> None:
    given = ", ".join(f"{key} {shape or ''}".strip() for key, shape in document["inputs"].items())
    console.print("{class} on {0}, {dtype}, mode {mode}\n".format(given, **document))
    for label in ("eager", "patched"):
        console.print(f"{label:10}{document[label]['call_ms']:.2f} ms per call")
