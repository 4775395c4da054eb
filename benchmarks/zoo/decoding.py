"""Models of the zoo at full depth, each generating from a short prompt at a batch of one."""

import functools
from typing import Any

import torch
from transformers import GenerationMixin

from benchmarks.zoo.building import ZOO, Builder, Built, Make
from portable_fusions.cli.workloads.generation import NOT_CUDNN

_DEPTHS = {
    "qwen3-30b-a3b": 32,  # of 48, so that all these fit on an H200 together
    "gpt-oss-20b": 24,
    "qwen3-vl-8b": 36,
    "qwen3.5-9b": 32,
    "whisper-large-v3": 32,
    "whisper-large-v3-turbo": 4,
}
_LIKE = {"whisper-large-v3": "whisper-large-v3-turbo"}  # whose encoder is cut in both


def _generating(name: str, make: Builder) -> Built:
    make.depth = _DEPTHS[name]
    model, _ = ZOO[_LIKE.get(name, name)](make)
    given: dict[str, Any] = {"input_ids": make.ids(100, 1, make.size(32, 4))}
    if model.main_input_name == "input_features":
        shape = 1, model.config.num_mel_bins, 2 * model.config.max_source_positions
        given = {"input_features": make.randn(*shape), "decoder_input_ids": given["input_ids"]}
    given |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), make.size(64, 3))

    def run() -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(NOT_CUDNN):  # whose bits vary in decoding
            made = GenerationMixin.generate(
                model, **given, output_logits=True, return_dict_in_generate=True
            )
        return torch.stack(made.logits)

    return model, run


DECODING: dict[str, Make] = {
    f"{name}-decoding": functools.partial(_generating, name) for name in _DEPTHS
}
