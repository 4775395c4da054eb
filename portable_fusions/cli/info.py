"""Show versions, devices, and the kernel that each op gets in each dtype, or why it gets none."""

from __future__ import annotations

import argparse
import itertools
from typing import Any

import torch
from rich.console import Console

from portable_fusions import backends
from portable_fusions.backends import ipex, plugins
from portable_fusions.cli import display
from portable_fusions.cli.common import choose_device, describe_device, sampler
from portable_fusions.cli.workloads.cases import CASES
from portable_fusions.device import Device
from portable_fusions.runtime import modes
from portable_fusions.spec import DTYPES, dtype_name

DEFAULT_DEVICE = "default: every GPU, or the CPU if there is none"
TOKENS, WIDTH = 8, 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none beyond the common ones."""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    *gpus, cpu = backends.available()
    devices = gpus or [cpu] if arguments.device is None else [choose_device(arguments.device)]
    return {
        "mode": modes.current().name,
        "no_triton_because": backends.triton_problem(),
        "cpu_build": not (
            torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None)
        ),
        "ipex": ipex.describe(),
        "plugins": [
            {"name": each.name, "package": each.package, "problem": each.problem}
            | ({"kernels": [*each.kernels]} if each.group == plugins.KERNELS else {})
            for each in (*plugins.load(), *plugins.load_kernels())
        ],
        "devices": [_capabilities(where) for where in devices],
    }


def _capabilities(where: Device) -> dict[str, Any]:
    """What real calls would get: each answer has been through the gate."""
    ops = []
    cases = list(itertools.product(CASES, DTYPES))
    refusal = backends.refusal(where)
    for case, dtype in (
        cases if refusal else display.progress(cases, f"Checking kernels on {where}")
    ):
        kernel, reason = None, refusal
        if not refusal:
            decision = case.decision(case.example(sampler(where, dtype), TOKENS, WIDTH))
            kernel, reason = decision.kernel, decision.reason
        ops.append(
            {"op": case.name, "dtype": dtype_name(dtype), "kernel": kernel, "reason": reason}
        )
    return {**describe_device(where), "ops": ops}


def show(document: dict[str, Any], console: Console) -> None:
    console.print(display.versions_line(document))
    console.print(f"Mode: {document['mode']}")
    if document["cpu_build"]:
        console.print("This torch is built without CUDA, ROCm and XPU: install your GPU vendor's.")
    if document["no_triton_because"]:
        console.print(document["no_triton_because"])
    if found := document["ipex"]:
        fit = "fits" if found["fits_torch"] else "does not fit"
        console.print(f"IPEX {found['version']} {fit} this torch. {found['advice']}")
    for plugin in document["plugins"]:
        state = f"skipped: {plugin['problem']}" if plugin["problem"] else "loaded"
        kind = "Kernels for" if "kernels" in plugin else "Backend"
        console.print(f"{kind} {plugin['name']} of {plugin['package']}: {state}")
    for entry in document["devices"]:
        console.print(f"\n{display.device_line(entry)}", style="bold")
        if entry["no_kernels_because"]:
            console.print(f"Every op runs eager: {entry['no_kernels_because']}.")
            continue
        rows = []
        for (op, kernel, reason), same in itertools.groupby(
            entry["ops"], lambda row: (row["op"], row["kernel"], row["reason"])
        ):
            rows.append((op, ", ".join(row["dtype"] for row in same), kernel or "eager", reason))
        console.print(display.table(("op", "dtypes", "runs", "why"), rows))
