"""Check every kernel against eager on this machine, bit for bit."""

from __future__ import annotations

import argparse
import itertools
from typing import Any

import torch
from rich.console import Console

from portable_fusions import backends, gate, planning, products
from portable_fusions.cli import display
from portable_fusions.cli.common import choose_device, describe_device, sampler
from portable_fusions.device import Device
from portable_fusions.ops import OPS
from portable_fusions.spec import DTYPES, Kernel, Op, ToolchainError, Unsupported, dtype_name

DEFAULT_DEVICE = "default: the first GPU"
TOKENS = 257
# FLUX.2 Klein's width, and one that is less aligned and loads a reduction's threads unevenly.
WIDTHS = (3072, 1156)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none beyond the common ones."""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    where = choose_device(arguments.device)
    checks = []
    if not backends.refusal(where):
        backend = backends.for_device(where)
        cases = [
            (op, candidates, dtype, width)
            for op in OPS
            for dtype in DTYPES
            for candidates in _rungs(backend.ladder(op, dtype))
            for width in WIDTHS
        ]
        for case in display.progress(cases, f"Verifying {where}"):
            checks += _check_rung(where, *case)
    status = "passed" if any(check["values_compared"] for check in checks) else "no kernels"
    if any(check["fault"] for check in checks):
        status = "failed"
    return {"status": status, "device": describe_device(where), "checks": checks}


def _rungs(ladder: list[Kernel]) -> list[list[Kernel]]:
    return [list(same) for _, same in itertools.groupby(ladder, lambda kernel: kernel.rung)]


def _check_rung(
    where: Device, op: Op, candidates: list[Kernel], dtype: torch.dtype, width: int
) -> list[dict[str, Any]]:
    """Of several candidates for eager's arithmetic, one is enough. The others must still run."""
    checks = [_check(where, op, kernel, dtype, width) for kernel in candidates]
    if match := next((check["kernel"] for check, _ in checks if check["values_compared"]), None):
        for check, has_run in checks:
            if check["fault"] and has_run:
                check.update(fault=None, skipped=f"{match} has eager's bits")
    return [check for check, _ in checks]


def _check(
    where: Device, op: Op, kernel: Kernel, dtype: torch.dtype, width: int
) -> tuple[dict[str, Any], bool]:
    """The outcome, and whether the kernel ran."""
    compared, fault, skipped, has_run = 0, None, None, True
    try:
        tensors, scalars = op.example(sampler(where, dtype), TOKENS, width)
        call = planning.describe(op, tensors, scalars, out=None)
        launch = kernel.plan(call)
        trial = gate.Trial(op, kernel, where, call, launch, tensors, scalars)
        if exact := products.mirroring(trial) if kernel.multiplies else trial:
            compared = gate.check(exact)
        else:
            products.bounded_error(trial)  # another order is no fault, but wrong sums are
            skipped = products.NO_MIRROR
    except Unsupported as refusal:
        skipped = str(refusal)
    except (gate.KernelFault, ToolchainError, torch.OutOfMemoryError) as error:
        fault, has_run = str(error), isinstance(error, gate.Mismatch)
    return {
        "op": op.name,
        "kernel": kernel.name,
        "dtype": dtype_name(dtype),
        "width": width,
        "values_compared": compared,
        "fault": fault,
        "skipped": skipped,
    }, has_run


def show(document: dict[str, Any], console: Console) -> None:
    console.print(display.versions_line(document))
    console.print(display.device_line(document["device"]), style="bold")
    checks = document["checks"]
    if not checks:
        console.print(f"Nothing to verify: {document['device']['no_kernels_because']}.")
        return
    rows = [(c["kernel"], c["dtype"], c["width"], _outcome(c)) for c in checks]
    console.print(display.table(("kernel", "dtype", "width", "values"), rows))
    if failed := sum(bool(check["fault"]) for check in checks):
        console.print(f"{failed} of {len(checks)} checks FAILED. The gate keeps such kernels out.")
    else:
        console.print(f"All {sum(not check['skipped'] for check in checks)} checks passed.")


def _outcome(check: dict[str, Any]) -> str:
    if check["skipped"]:
        return f"not used: {check['skipped']}"
    return check["fault"] or f"{check['values_compared']:,} identical"
