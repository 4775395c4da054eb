"""``compare`` for a language model: greedy generation from seeded prompts."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import inspect
import statistics
import time
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch.nn.attention import SDPBackend, sdpa_kernel

from portable_fusions import patch, replay, report
from portable_fusions.cli import common, display
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError
from portable_fusions.cli.workloads import loading, race, timing
from portable_fusions.cli.workloads.presets import LANGUAGE_PRESETS
from portable_fusions.device import Device
from portable_fusions.regions.forwards import patched_modules
from portable_fusions.runtime import modes
from portable_fusions.verify import bits

OPTIONS = ("batches", "tokens_in", "tokens_out", "no_cudnn", "static")
_CONTENDERS = ("eager", "patched", "static")
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Generated(NamedTuple):
    tokens: torch.Tensor  # [batch, step]
    logits: tuple[torch.Tensor, ...]  # for each step
    prefill_seconds: float


class Digest(NamedTuple):
    """A run, held to eager's first. Its logits are too large to keep."""

    prefill_seconds: float
    tokens: torch.Tensor
    logits_sha256: str
    differing_share: float


class _PrefillTimer:
    """A logits processor. transformers reads its signature on each step, slowly for a function."""

    def __init__(self, where: Device) -> None:
        self.seconds = 0.0
        self._where, self._start = where, time.perf_counter()

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.seconds:
            self._where.synchronize()
            self.seconds = time.perf_counter() - self._start
        return scores


def prompts(model: Any, batch: int, length: int, seed: int) -> dict[str, torch.Tensor]:
    """Seeded tokens, padded on the left: each row is shorter than the one before, down to half."""
    generator = torch.Generator().manual_seed(seed)
    vocabulary = model.config.get_text_config().vocab_size
    tokens = torch.randint(vocabulary, (batch, length), generator=generator)
    padding = -(-torch.arange(batch)[:, None] * (length // 2) // batch)
    mask = (torch.arange(length) >= padding).long()
    return {"input_ids": (tokens * mask).to(model.device), "attention_mask": mask.to(model.device)}


def generate(
    model: Any, prompt: dict[str, torch.Tensor], count: int, where: Device, cache: Any = None
) -> Generated:
    """Exactly this many greedy tokens, whatever the checkpoint says about sampling and stopping."""
    timer = _PrefillTimer(where)
    model.generation_config = importlib.import_module("transformers").GenerationConfig(
        max_new_tokens=count, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    if cache is not None:
        cache.reset()
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        prompt = {**prompt, "cache" if is_renamed else "past_key_values": cache}
    output = model.generate(**prompt, logits_processor=[timer])
    return Generated(output.sequences[:, -count:], output.logits, timer.seconds)


def run(arguments: argparse.Namespace, name: str, where: Device, mode: str) -> dict[str, Any]:
    tiny = name in LANGUAGE_PRESETS and LANGUAGE_PRESETS[name].tiny
    tokens_in = arguments.tokens_in or (8 if tiny else 128)
    tokens_out = arguments.tokens_out or (4 if tiny else 64)
    advice = f"{where} has too little free memory for {name}: try fewer --blocks or --tokens-in"
    attention = sdpa_kernel(NOT_CUDNN) if arguments.no_cudnn else contextlib.nullcontext()
    with common.memory_advice(advice), modes.mode(mode), attention:
        for _ in display.progress([name], f"Preparing {name} on {where}"):
            dtype, seed = DTYPES_BY_NAME[arguments.dtype], arguments.seed
            model = loading.build_language_model(name, where, dtype, seed, arguments.blocks)
        most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if most and tokens_in + tokens_out > most:
            raise UsageError(f"{name!r} takes {most} tokens in all: lower --tokens-in or -out")
        models = {"eager": model, "patched": patch(race.twin(model), graphs=arguments.graphs)}
        if arguments.static:
            models["static"] = race.twin(model)
        batches = [
            _race(models, prompts(model, batch, tokens_in, seed), tokens_out, arguments, where)
            for batch in dict.fromkeys(arguments.batches or (1, 2, 4, 8))
        ]
        weights_ms = timing.streaming_ms(where, _weight_bytes(model)) if arguments.graphs else None
    return {
        "tokens_in": tokens_in,
        "tokens_out": tokens_out,
        "no_cudnn": arguments.no_cudnn,
        "graphs": arguments.graphs,
        "weights_ms": weights_ms,
        **{key: all(batch[key] for batch in batches) for key in ("identical", "finite")},
        "batches": batches,
        "speedup": batches[0]["decode_speedup"] or batches[0]["prefill_speedup"],
        "report": report(models["patched"]).to_dict(),
    }


def _weight_bytes(model: Any) -> int:
    """What one step reads: of the embedding only a row, unless it is the output's weight too."""
    unread = model.get_input_embeddings()
    read = {w for each in model.modules() if each is not unread for w in each.parameters(False)}
    return sum(weight.nbytes for weight in read)


def _capture_cost(model: Any, batch: int) -> dict[str, Any] | None:
    for _, forward in patched_modules(model):
        if isinstance(forward.group, replay.Decoder) and batch in forward.group.costs:
            return forward.group.costs[batch]._asdict()
    return None


def _static_cache(model: Any, length: int) -> Any:
    """Given one, transformers compiles the decoding step. It gets its best case: shapes that are
    fixed, and a cache that stays in place, so that its graphs are not recorded for every call.
    """
    torch.compiler.reset()
    kind = importlib.import_module("transformers").StaticCache
    return kind(config=model.config, max_cache_len=length)


def _race(
    models: dict[str, Any],
    prompt: dict[str, torch.Tensor],
    count: int,
    arguments: argparse.Namespace,
    where: Device,
) -> dict[str, Any]:
    first: dict[str, torch.Tensor] = {}

    def keep(made: Generated) -> Digest:
        logits = torch.stack(made.logits).cpu()
        eagers = first.setdefault("logits", logits)
        is_same = torch.equal(bits.as_integers(logits), bits.as_integers(eagers))
        share = 0.0 if is_same else bits.count_differences(logits, eagers) / logits.numel()
        return Digest(made.prefill_seconds, made.tokens.cpu(), race.sha256(logits), share)

    def attempt(label: str, is_first: bool) -> Generated:
        return generate(models[label], prompt, count, where, caches.get(label))

    batch, length = prompt["input_ids"].shape
    caches = {"static": _static_cache(models["static"], length + count)} if arguments.static else {}
    doing = f"generating at batch {batch}"
    # With a sliding window, torch.compile records its graphs in the calls after the first.
    runs = race.run(where, [*models], arguments.rounds, doing, attempt, keep, [*caches] * 2)
    summaries = {label: _summary(each, runs["eager"][0].result) for label, each in runs.items()}
    eager, patched = summaries["eager"], summaries["patched"]
    made = [run.result for run in (*runs["eager"], *runs["patched"])]
    return {
        "batch": batch,
        "identical": len({(m.logits_sha256, race.sha256(m.tokens)) for m in made}) == 1,
        "finite": not (first["logits"].isnan() | first["logits"].isposinf()).any(),
        **{label: summaries.get(label) for label in _CONTENDERS},
        "capture": _capture_cost(models["patched"], batch),
        "prefill_speedup": eager["prefill_ms"] / patched["prefill_ms"],
        "decode_speedup": eager["token_ms"] / patched["token_ms"] if count > 1 else None,
    }


def _summary(runs: list[race.Run], eager: Digest) -> dict[str, Any]:
    first, *timed = runs
    worst: Digest = max((run.result for run in runs), key=lambda made: made.differing_share)
    prefill_ms = [run.result.prefill_seconds * 1e3 for run in timed]
    later_tokens = eager.tokens.shape[1] - 1
    decode_ms = [(run.seconds - run.result.prefill_seconds) * 1e3 for run in timed]
    token_ms = [each / later_tokens for each in decode_ms] if later_tokens else []
    return {
        "changes": _changes(eager.tokens.tolist(), worst.tokens.tolist()),
        "tokens_sha256": race.sha256(worst.tokens),
        "logits_sha256": worst.logits_sha256,
        "repeatable": len({run.result.logits_sha256 for run in runs}) == 1,
        "differing_share": worst.differing_share,
        "prefill_ms": statistics.median(prefill_ms),
        "token_ms": statistics.median(token_ms) if token_ms else None,
        "token_ms_by_run": token_ms,
        "first_call_s": first.seconds,
        **race.peaks(runs),
    }


def _changes(eager: list[list[int]], other: list[list[int]]) -> list[dict[str, Any]]:
    """For each row that differs, both continuations from the first token that does."""
    changes = []
    for row, (expected, actual) in enumerate(zip(eager, other, strict=True)):
        if steps := [step for step, token in enumerate(expected) if token != actual[step]]:
            rest = {"tokens": actual[steps[0] :], "eager_tokens": expected[steps[0] :]}
            changes.append({"row": row, "step": steps[0], **rest})
    return changes


def show(document: dict[str, Any], console: Console) -> None:
    layers = f", {document['blocks']} layers" if document["blocks"] else ""
    title = "{tokens_in} tokens in, {tokens_out} out{0}, {dtype}, mode {mode}"
    console.print(title.format(layers, **document))
    if document["weights_ms"]:
        console.print(f"Streaming the weights takes {document['weights_ms']:.2f} ms per token")
    for batch in document["batches"]:
        title = "\nBatch {batch}"
        title += ": prefill {prefill_speedup:.3f}x" if batch["prefill_speedup"] else ""
        title += ", decoding {decode_speedup:.3f}x" if batch["decode_speedup"] else ""
        console.print(title.format(**batch), style="bold")
        if cost := batch["capture"]:
            memory = f" and {cost['device_bytes'] / 2**20:,.0f} MiB" if cost["device_bytes"] else ""
            console.print(f"Capture and its check took {cost['seconds']:.2f} s{memory}")
            console.print(
                f"Compiling and verifying its kernels took {cost['kernel_seconds']:.2f} s"
            )
        for label in filter(batch.get, _CONTENDERS):
            run = batch[label]
            console.print(f"{label:10}{', '.join(_facts(run))}")
            for what in ("tokens", "logits"):
                console.print(f"{'':10}{what} SHA-256 {run[f'{what}_sha256']}", soft_wrap=True)
            for change in run["changes"]:
                line = "row {row}, from token {step}: {tokens} in place of {eager_tokens}"
                console.print(" " * 10 + line.format(**change))


def _facts(run: dict[str, Any]) -> list[str]:
    facts = [f"prefill {run['prefill_ms']:.2f} ms"]
    if run["token_ms"]:
        facts.append(f"{run['token_ms']:.2f} ms per token")
    facts += race.describe(run, "logits")
    return facts if run["repeatable"] else [*facts, "varies from run to run"]
