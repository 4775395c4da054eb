"""Run a model eager and patched, on seeded input: hashes, times, and what was fused."""

from __future__ import annotations

import argparse
from typing import Any

from rich.console import Console

from portable_fusions.cli import common, display
from portable_fusions.cli.common import DTYPES_BY_NAME, UsageError, whole_number
from portable_fusions.cli.workloads import calling, denoising, generation, loading
from portable_fusions.cli.workloads.families import FRAMES_PER_LATENT, PIXELS_PER_TOKEN
from portable_fusions.cli.workloads.presets import ALL_PRESETS
from portable_fusions.regions.reporting import describe_chains, describe_rest
from portable_fusions.runtime import modes

DEFAULT_DEVICE = "default: the first GPU, or the CPU if there is none"
_KINDS = {"diffusion": denoising, "language": generation, "other": calling}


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
        help=f"a preset with seeded random weights ({', '.join(ALL_PRESETS)}), or a checkpoint's "
        "folder or hub id (default: flux2-klein-4b if the device can hold it, else flux2-tiny)",
    )
    add("--blocks", type=whole_number(1), help="keep only this many blocks of each kind")
    add("--rounds", type=whole_number(1), default=3, help="timed A-B-B-A rounds (3)")
    add(
        "--seed", type=whole_number(0, bits=63), default=0, help="for weights, noise and prompt (0)"
    )
    common.add_dtype(parser, "of the weights")
    add("--strict", action="store_true", help="fail if nothing was fused")
    add("--mode", choices=modes.NAMES, help=f"for the patched model ({modes.VARIABLE}, or auto)")
    add(
        "--graphs", action="store_true", help="patch with graphs=True, which replays captured calls"
    )

    add = parser.add_argument_group("diffusion models").add_argument
    add(
        "--size",
        type=whole_number(pixels, pixels),
        help="image side (1024; Wan: 640; SD 1.5: 512; tiny: 64)",
    )
    add("--frames", type=_frame_count, help="of a video (81; tiny: 5)")
    add("--steps", type=whole_number(1), help="denoising steps (4)")
    add("--lora", type=whole_number(1), metavar="RANK", help="add a seeded LoRA to the attention")
    add("--prompt", help="also time the whole pipeline on this text, and compare the PNGs")
    add("--save-images", metavar="FOLDER", help="likewise, and write eager.png and patched.png")
    add("--inductor", action="store_true", help="also run torch.compile on each repeated block")
    add("--cold", action="store_true", help="time first calls in new processes, with empty caches")
    add("--profile", action="store_true", help="time kernels outside matmul and attention")

    add = parser.add_argument_group("language models").add_argument
    add("--batches", type=whole_number(1), nargs="+", metavar="N", help="batch sizes (1 2 4 8)")
    add(
        "--tokens-in", type=whole_number(1), metavar="N", help="the longest prompt's (128; tiny: 8)"
    )
    add("--tokens-out", type=whole_number(1), metavar="N", help="to generate (64; tiny: 4)")
    add("--static", action="store_true", help="also run a static cache with torch.compile")
    add("--no-cudnn", action="store_true", help="keep attention off cuDNN, whose bits can vary")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    where, name = common.choose_device(arguments.device), arguments.model
    if name is None:
        name = loading.default_preset(where, DTYPES_BY_NAME[arguments.dtype])
    loading.check_name(name)
    given = {
        k: [o for o in each.OPTIONS if getattr(arguments, o) not in (None, False)]
        for k, each in _KINDS.items()
    }
    # A checkpoint that cannot be read is taken for what the options say, and loading tells why.
    kind = loading.kind_of(name) or ("language" if given["language"] else "diffusion")
    for other, options in given.items():
        if other != kind and options:
            flag = options[0].replace("_", "-")
            raise UsageError(f"--{flag} is for {other} models, and {name!r} is not one")
    mode = arguments.mode or modes.current().name
    result = _KINDS[kind].run(arguments, name, where, mode)
    has_fused = result["report"]["fused"] > 0
    if not has_fused:  # both ran the same code
        for each in (result, result.get("images") or {}, *result.get("batches", ())):
            each.update({key: None for key in each if key.endswith("speedup")})
    passes = result["identical"] and result["finite"] and (has_fused or not arguments.strict)
    return {
        "status": "passed" if passes else "failed",
        "model": name,
        "kind": kind,
        "random_weights": name in ALL_PRESETS,
        "device": common.describe_device(where),
        "mode": mode,
        "orders_found": common.orders_found(where),
        **{key: getattr(arguments, key) for key in ("dtype", "blocks", "seed", "strict")},
        **result,
    }


def show(document: dict[str, Any], console: Console) -> None:
    weights = "seeded random weights" if document["random_weights"] else "checkpoint weights"
    console.print(display.versions_line(document))
    console.print(
        f"{document['model']} ({weights}) on {display.device_line(document['device'])}",
        style="bold",
    )
    _KINDS[document["kind"]].show(document, console)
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


def _verdict(document: dict[str, Any]) -> str:
    counts = document["report"]
    batches = document.get("batches", [])
    for label, whose in (("eager", "eager's own"), ("patched", "the patched model's")):
        if not all(batch[label]["repeatable"] for batch in batches):
            advice = "" if document["no_cudnn"] else " cuDNN's attention can: try --no-cudnn."
            return f"FAILED: {whose} output varies from run to run.{advice}"
    if not document.get("repeatable", True) and not document["identical"]:
        return "FAILED: eager's own output varies from run to run."
    if not document["identical"]:
        return "FAILED: the outputs differ."
    if not document["finite"]:
        return "FAILED: eager's own output is not finite, so equal hashes prove little."
    if not counts["fused"] and document["strict"]:
        return f"FAILED, by --strict. {counts['verdict']}"
    if not counts["fused"]:
        return "Identical, but nothing was fused: both ran the original code. The table says why."
    doing = ""
    if batches:
        phase = "decoding" if batches[0]["decode_speedup"] else "prefill"
        doing = f" in {phase} at batch {batches[0]['batch']}"
    return (
        f"Identical, and {document['speedup']:.3f}x eager's speed{doing}, "
        f"with {counts['fused']} fused calls and {counts['eager']} fallbacks."
    )
