"""Run a seeded denoise with a model eager and patched: hashes, times, and what was fused."""

from __future__ import annotations

import argparse
import copy
import hashlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console

from portable_fusions import backends, modes, patch, report
from portable_fusions.cli import display, flux2
from portable_fusions.cli.common import UsageError, choose_device, describe_device
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.reporting import describe_chains
from portable_fusions.spec import DTYPES, dtype_name

DEFAULT_DEVICE = "default: the first GPU, or the CPU if there is none"
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}


def _whole_number(least: int, step: int = 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**63 or int(text) % step:
            kind = "a whole number" if step == 1 else f"a multiple of {step}"
            raise argparse.ArgumentTypeError(f"expected {kind} from {least} up, not {text!r}")
        return int(text)

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, pixels = parser.add_argument, flux2.PIXELS_PER_TOKEN
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"a preset with seeded random weights ({', '.join(flux2.PRESETS)}), or a FLUX.2 "
        "checkpoint's folder or hub id (default: the largest preset that the device can hold)",
    )
    add("--size", type=_whole_number(pixels, pixels), help="image side (1024; flux2-tiny: 64)")
    add("--steps", type=_whole_number(1), default=4, help="denoising steps (4)")
    add("--rounds", type=_whole_number(1), default=3, help="timed A-B-B-A rounds (3)")
    add("--seed", type=_whole_number(0), default=0, help="for weights, noise and prompt (0)")
    add("--dtype", choices=_DTYPES, default="bfloat16", help="of the weights (bfloat16)")
    add("--mode", choices=modes.NAMES, help=f"for the patched model ({modes.VARIABLE}, or auto)")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    where, dtype = choose_device(arguments.device), _DTYPES[arguments.dtype]
    name = flux2.largest_preset(where, dtype) if arguments.model is None else arguments.model
    flux2.check_name(name)
    preset = flux2.PRESETS.get(name, flux2.CHECKPOINT)
    work = {
        "size": arguments.size or preset.size,
        "text_tokens": preset.text_tokens,
        "steps": arguments.steps,
        "seed": arguments.seed,
    }
    mode = arguments.mode or modes.current().name
    try:
        for _ in display.progress([name], f"Preparing {name} on {where}"):
            eager = flux2.build(name, where, dtype, arguments.seed)
        # The twin shares every weight, so that eager is a model that was never patched.
        patched = patch(copy.deepcopy(eager, {id(p): p for p in eager.parameters()}))
        denoise = flux2.denoiser(eager, where, **work)
        with modes.mode(mode):
            runs = _race({"eager": eager, "patched": patched}, denoise, where, arguments.rounds)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            f"{where} has too little free memory for {name}: "
            "try a smaller --size or --steps, or flux2-tiny"
        ) from None

    summaries = {label: _summary(each, arguments.steps) for label, each in runs.items()}
    identical = len({run["sha256"] for each in runs.values() for run in each}) == 1
    finite = all(run["finite"] for run in runs["eager"])
    return {
        "status": "passed" if identical and finite else "failed",
        "model": name,
        "random_weights": name in flux2.PRESETS,
        "device": describe_device(where),
        "dtype": arguments.dtype,
        "mode": mode,
        **work,
        "identical": identical,
        "finite": finite,
        **summaries,
        "speedup": summaries["eager"]["step_ms"] / summaries["patched"]["step_ms"],
        "report": report(patched).to_dict(),
    }


def _race(
    models: dict[str, Any], denoise: Callable[[Any], torch.Tensor], where: Device, rounds: int
) -> dict[str, list[dict[str, Any]]]:
    """Each model's runs, a warm-up first. A-B-B-A order cancels a card's drift as it heats up."""
    runs: dict[str, list[dict[str, Any]]] = {label: [] for label in models}
    order = [*models, *[*models, *reversed(models)] * rounds]
    label = "Denoising" if backends.refusal(where) else "Tracing, verifying and denoising"
    for contender in display.progress(order, label):
        where.synchronize()
        start = time.perf_counter()
        latents = denoise(models[contender])
        where.synchronize()
        seconds = time.perf_counter() - start
        data = latents.cpu().contiguous().view(torch.uint8).numpy()
        runs[contender].append(
            {
                "seconds": seconds,
                "sha256": hashlib.sha256(data.tobytes()).hexdigest(),
                "finite": bool(latents.isfinite().all()),
            }
        )
    return runs


def _summary(runs: list[dict[str, Any]], steps: int) -> dict[str, Any]:
    step_ms = [run["seconds"] * 1e3 / steps for run in runs[1:]]
    return {
        "sha256": runs[-1]["sha256"],
        "repeatable": len({run["sha256"] for run in runs}) == 1,
        "step_ms": statistics.median(step_ms),
        "step_ms_by_run": step_ms,
    }


def show(document: dict[str, Any], console: Console) -> None:
    weights = "seeded random weights" if document["random_weights"] else "checkpoint weights"
    console.print(display.versions_line(document))
    console.print(
        f"{document['model']} ({weights}) on {display.device_line(document['device'])}",
        style="bold",
    )
    console.print("{size} x {size}, {steps} steps, {dtype}, mode {mode}\n".format(**document))
    for label in ("eager", "patched"):
        run = document[label]
        varies = "" if run["repeatable"] else " (varies from run to run)"
        console.print(f"{label:8}{run['step_ms']:.2f} ms per step")
        console.print(f"{'':8}SHA-256 {run['sha256']}{varies}", soft_wrap=True)

    counts = document["report"]
    rows = [
        (call["op"], call["count"], "fused" if call["kernel"] else "eager", call["reason"])
        for call in counts["calls"]
    ]
    console.print(display.table(("op or block", "calls", "ran", "why"), rows))
    for block in counts["blocks"]:
        if block["chains"] is not None:
            console.print(
                f"Each of {block['instances']} {block['block']}: {describe_chains(block)}"
            )
        for note in block["notes"]:
            console.print(f"  {note}")
    console.print(_verdict(document), style="bold")


def _verdict(document: dict[str, Any]) -> str:
    counts = document["report"]
    if not document["identical"]:
        return "FAILED: the outputs differ."
    if not document["finite"]:
        return "FAILED: eager's own output is not finite, so equal hashes prove little."
    if not counts["fused"]:
        return "Identical, but nothing was fused: both ran the original code. The table says why."
    return (
        f"Identical, and {document['speedup']:.3f}x eager's speed, "
        f"with {counts['fused']} fused calls and {counts['eager']} fallbacks."
    )
