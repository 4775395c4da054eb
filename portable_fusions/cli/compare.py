"""Run a seeded denoise with a model eager and patched: hashes, times, and what was fused."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import hashlib
import statistics
from typing import Any

import torch
from rich.console import Console

from portable_fusions import backends, bits, modes, report
from portable_fusions.cli import cold, common, display, loading, timing
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError, whole_number
from portable_fusions.cli.families import FRAMES_PER_LATENT, PIXELS_PER_TOKEN
from portable_fusions.cli.presets import PRESETS
from portable_fusions.cli.workload import Job, Workload
from portable_fusions.device import is_out_of_memory
from portable_fusions.reporting import describe_chains, describe_rest
from portable_fusions.spec import first_line

DEFAULT_DEVICE = "default: the first GPU, or the CPU if there is none"
_CONTENDERS = ("eager", "patched", "inductor")


def _frame_count(text: str) -> int:
    if whole_number(1)(text) % FRAMES_PER_LATENT != 1:
        raise argparse.ArgumentTypeError(f"expected 1, 5, 9 and so on, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, pixels = parser.add_argument, PIXELS_PER_TOKEN
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"a preset with seeded random weights ({', '.join(PRESETS)}), or a checkpoint's "
        "folder or hub id (default: flux2-klein-4b if the device can hold it, else flux2-tiny)",
    )
    add("--size", type=whole_number(pixels, pixels), help="image side (1024; Wan: 640; tiny: 64)")
    add("--frames", type=_frame_count, help="of a video (81; tiny: 5)")
    add("--blocks", type=whole_number(1), help="keep only this many blocks of each kind")
    add("--steps", type=whole_number(1), default=4, help="denoising steps (4)")
    add("--rounds", type=whole_number(1), default=3, help="timed A-B-B-A rounds (3)")
    add(
        "--seed", type=whole_number(0, bits=63), default=0, help="for weights, noise and prompt (0)"
    )
    add("--dtype", choices=DTYPES_BY_NAME, default="bfloat16", help="of the weights (bfloat16)")
    add("--mode", choices=modes.NAMES, help=f"for the patched model ({modes.VARIABLE}, or auto)")
    add("--inductor", action="store_true", help="also run torch.compile on each repeated block")
    add("--cold", action="store_true", help="time first calls in new processes, with empty caches")
    add("--profile", action="store_true", help="time kernels outside matmul and attention")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    where, name = common.choose_device(arguments.device), arguments.model
    if name is None:
        name = loading.default_preset(where, DTYPES_BY_NAME[arguments.dtype])
    loading.check_name(name)
    options = {
        key: getattr(arguments, key) for key in ("dtype", "seed", "blocks", "size", "frames")
    }
    job, mode = Job(name, str(where), **options), arguments.mode or modes.current().name
    labels = _CONTENDERS if arguments.inductor else _CONTENDERS[:2]
    cold_seconds = {}
    if arguments.cold:  # before this process takes the device's memory
        for label in display.progress(labels, "Timing first calls with empty caches"):
            cold_seconds[label] = cold.first_call_seconds(job, label, mode)

    advice = f"{where} has too little free memory for {name}: try a smaller --size or --blocks"
    with common.memory_advice(advice), modes.mode(mode):
        for _ in display.progress([name], f"Preparing {name} on {where}"):
            work = Workload(job)
        models = {label: work.contender(label) for label in labels}
        runs = _race(work, models, arguments.steps, arguments.rounds)
        counts = report(models["patched"]).to_dict()
        results = {label: _summary(each, runs["eager"][-1]) for label, each in runs.items()}
        for label, result in results.items():
            result["first_call_s"] = cold_seconds.get(label, result["first_call_s"])
            if arguments.profile:
                denoise = functools.partial(work.denoise, models[label], arguments.steps)
                total = timing.other_kernel_ms(where, denoise)
                result["other_kernel_ms"] = total and total / arguments.steps

    identical = len({run.sha256 for label in labels[:2] for run in runs[label][1:]}) == 1
    identical = identical and runs["eager"][0].sha256 == runs["patched"][0].sha256
    finite = all(run.latents.isfinite().all() for run in runs["eager"])
    return {
        "status": "passed" if identical and finite else "failed",
        "model": name,
        "random_weights": name in PRESETS,
        "device": common.describe_device(where),
        "dtype": job.dtype,
        "mode": mode,
        "size": work.size,
        "frames": work.frames,
        "text_tokens": work.text_tokens,
        "blocks": job.blocks,
        "steps": arguments.steps,
        "seed": job.seed,
        "cold": arguments.cold,
        "identical": identical,
        "finite": finite,
        **{label: results.get(label) for label in _CONTENDERS},
        "speedup": results["eager"]["step_ms"] / results["patched"]["step_ms"],
        "report": counts,
    }


@dataclasses.dataclass(frozen=True)
class Run:
    step_seconds: float
    peak_bytes: int | None
    latents: torch.Tensor

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.latents.view(torch.uint8).numpy().tobytes()).hexdigest()


def _race(work: Workload, models: dict[str, Any], steps: int, rounds: int) -> dict[str, list[Run]]:
    """Each model's first call, and then its timed runs. A-B-B-A order cancels a card's drift."""
    runs: dict[str, list[Run]] = {label: [] for label in models}
    order = [*models, *[*models, *reversed(models)] * rounds]
    title = "Denoising" if backends.refusal(work.device) else "Tracing, verifying and denoising"
    for label in display.progress(order, title):
        count = steps if runs[label] else 1
        work.device.reset_peak_memory()
        try:
            denoise = functools.partial(work.denoise, models[label], count)
            seconds, latents = timing.wall_seconds(work.device, denoise)
        except Exception as error:
            if label == "patched" or is_out_of_memory(error):
                raise
            raise UsageError(f"the {label} model cannot run this: {first_line(error)}") from error
        peak = work.device.peak_memory()
        runs[label].append(Run(seconds / count, peak, latents.cpu().contiguous()))
        del latents
    return runs


def _summary(runs: list[Run], eager: Run) -> dict[str, Any]:
    first, *timed = runs
    step_ms = [run.step_seconds * 1e3 for run in timed]
    return {
        "sha256": timed[-1].sha256,
        "repeatable": len({run.sha256 for run in timed}) == 1,
        "differing_share": bits.count_differences(timed[-1].latents, eager.latents)
        / eager.latents.numel(),
        "step_ms": statistics.median(step_ms),
        "step_ms_by_run": step_ms,
        "first_call_s": first.step_seconds,
        "first_call_peak_bytes": first.peak_bytes,
        "peak_bytes": max(run.peak_bytes or 0 for run in timed) or None,
        "other_kernel_ms": None,
    }


def show(document: dict[str, Any], console: Console) -> None:
    weights = "seeded random weights" if document["random_weights"] else "checkpoint weights"
    console.print(display.versions_line(document))
    console.print(
        f"{document['model']} ({weights}) on {display.device_line(document['device'])}",
        style="bold",
    )
    extent = "".join(f", {document[key]} {key}" for key in ("frames", "blocks") if document[key])
    console.print(
        "{size} x {size}{0}, {steps} steps, {dtype}, mode {mode}\n".format(extent, **document)
    )
    for label in filter(document.get, _CONTENDERS):
        run = document[label]
        varies = "" if run["repeatable"] else " (varies from run to run)"
        console.print(f"{label:10}{', '.join(_facts(run, cold=document['cold']))}")
        console.print(f"{'':10}SHA-256 {run['sha256']}{varies}", soft_wrap=True)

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
        for note in describe_rest(block):
            console.print(f"  {note}")
    console.print(_verdict(document), style="bold")


def _facts(run: dict[str, Any], *, cold: bool) -> list[str]:
    facts = [f"{run['step_ms']:.2f} ms per step"]
    if run["other_kernel_ms"]:
        facts.append(f"{run['other_kernel_ms']:.2f} ms in kernels outside matmul and attention")
    facts.append(f"{'cold ' if cold else ''}first call {run['first_call_s']:.1f} s")
    if run["peak_bytes"]:
        facts.append(f"peak memory {run['peak_bytes'] / 2**20:,.0f} MiB")
    if run["differing_share"]:
        facts.append(f"{run['differing_share']:.1%} of outputs differ")
    return facts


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
