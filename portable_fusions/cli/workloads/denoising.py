"""``compare`` for a diffusion model: a seeded denoise."""

from __future__ import annotations

import argparse
import functools
import statistics
from typing import Any

import torch
from rich.console import Console

from portable_fusions import report
from portable_fusions.cli import common, display
from portable_fusions.cli.workloads import cold, families, pipeline, race, timing
from portable_fusions.cli.workloads.workload import Job, Workload
from portable_fusions.device import Device
from portable_fusions.runtime import modes
from portable_fusions.verify import bits

OPTIONS = (
    "size",
    "frames",
    "steps",
    "lora",
    "prompt",
    "save_images",
    "inductor",
    "cold",
    "profile",
)
_CONTENDERS = ("eager", "patched", "inductor")


def run(arguments: argparse.Namespace, name: str, where: Device, mode: str) -> dict[str, Any]:
    options = {
        key: getattr(arguments, key)
        for key in ("dtype", "seed", "blocks", "size", "frames", "lora", "graphs")
    }
    job, steps = Job(name, str(where), **options), arguments.steps or 4
    labels = _CONTENDERS if arguments.inductor else _CONTENDERS[:2]
    wants_images = (arguments.prompt, arguments.save_images) != (None, None)
    if wants_images:
        pipeline.check(name, arguments.prompt, arguments.save_images)
    cold_seconds, images = {}, None
    if arguments.cold:  # before this process takes the device's memory
        for label in display.progress(labels, "Timing first calls with empty caches"):
            cold_seconds[label] = cold.first_call_seconds(job, label, mode)

    smaller = "--lora, --size or --blocks" if job.lora else "--size or --blocks"
    advice = f"{where} has too little free memory for {name}: try a smaller {smaller}"
    with common.memory_advice(advice), modes.mode(mode):
        for _ in display.progress([name], f"Preparing {name} on {where}"):
            work = Workload(job)
        models = {label: work.contender(label) for label in labels}

        def attempt(label: str, is_first: bool) -> Any:
            return work.denoise(models[label], 1 if is_first else steps)

        # Convolutions are checked, and graphs captured, once their shapes come again.
        settles = job.graphs or work.family is families.UNET
        warm_ups = ["patched"] * -(-4 // steps) * settles
        runs = race.run(
            where, labels, arguments.rounds, "denoising", attempt, torch.Tensor.cpu, warm_ups
        )
        counts = report(models["patched"]).to_dict()
        results = {label: _summary(each, runs["eager"][-1], steps) for label, each in runs.items()}
        for label, result in results.items():
            result["first_call_s"] = cold_seconds.get(label, result["first_call_s"])
            if arguments.profile:
                denoise = functools.partial(work.denoise, models[label], steps)
                total = timing.other_kernel_ms(where, denoise)
                result["other_kernel_ms"] = total and total / steps
        if wants_images:
            images = pipeline.run(job, work, models["patched"], steps, arguments)

    eager, patched = ([race.sha256(run.result) for run in runs[label]] for label in labels[:2])
    identical = eager[0] == patched[0] and len({*eager[1:], *patched[1:]}) == 1
    finite = all(run.result.isfinite().all() for run in runs["eager"])
    return {
        "size": work.size,
        "frames": work.frames,
        "text_tokens": work.text_tokens,
        "steps": steps,
        "cold": arguments.cold,
        "lora": job.lora,
        "graphs": job.graphs,
        "images": images,
        "identical": identical and (images is None or images["identical"]),
        "finite": finite,
        **{label: results.get(label) for label in _CONTENDERS},
        "speedup": results["eager"]["step_ms"] / results["patched"]["step_ms"],
        "report": counts,
    }


def _summary(runs: list[race.Run], eager: race.Run, steps: int) -> dict[str, Any]:
    first, *timed = runs
    step_ms = [run.seconds * 1e3 / steps for run in timed]
    digests = [race.sha256(run.result) for run in timed]
    return {
        "sha256": digests[-1],
        "repeatable": len(set(digests)) == 1,
        "differing_share": bits.count_differences(timed[-1].result, eager.result)
        / eager.result.numel(),
        "step_ms": statistics.median(step_ms),
        "step_ms_by_run": step_ms,
        "first_call_s": first.seconds,
        **race.peaks(runs),
        "other_kernel_ms": None,
    }


def show(document: dict[str, Any], console: Console) -> None:
    extent = "".join(f", {document[key]} {key}" for key in ("frames", "blocks") if document[key])
    extent += f", a rank-{document['lora']} LoRA" if document["lora"] else ""
    console.print(
        "{size} x {size}{0}, {steps} steps, {dtype}, mode {mode}\n".format(extent, **document)
    )
    for label in filter(document.get, _CONTENDERS):
        run = document[label]
        varies = "" if run["repeatable"] else " (varies from run to run)"
        console.print(f"{label:10}{', '.join(_facts(run, cold=document['cold']))}")
        console.print(f"{'':10}SHA-256 {run['sha256']}{varies}", soft_wrap=True)
    if images := document["images"]:
        speed = f": {images['speedup']:.3f}x eager's speed" if images["speedup"] else ""
        console.print(
            f"\nThe whole pipeline on {images['prompt']!r}{speed}, {images['fused']} fused calls"
        )
        for label in _CONTENDERS[:2]:
            file = f" of {images[label]['file']!r}" if images[label]["file"] else ""
            parts = (f"{name} {ms:.1f}" for name, ms in images[label]["component_ms"].items())
            console.print(f"{label:10}{images[label]['call_ms']:.1f} ms ({', '.join(parts)})")
            console.print(f"{'':10}PNG SHA-256 {images[label]['sha256']}{file}", soft_wrap=True)


def _facts(run: dict[str, Any], *, cold: bool) -> list[str]:
    facts = [f"{run['step_ms']:.2f} ms per step"]
    if run["other_kernel_ms"]:
        facts.append(f"{run['other_kernel_ms']:.2f} ms in kernels outside matmul and attention")
    return facts + race.describe(run, "outputs", cold=cold)
