"""Check each case's kernels and each primitive against eager on this machine, bit for bit."""

from __future__ import annotations

import argparse
import itertools
import warnings
from typing import Any

import torch
from rich.console import Console

from portable_fusions import backends
from portable_fusions.cli import display
from portable_fusions.cli.common import choose_device, describe_device, orders_found, sampler
from portable_fusions.cli.workloads.cases import CASES, PRIMITIVES, Case
from portable_fusions.device import Device
from portable_fusions.runtime import modes, obstacles
from portable_fusions.runtime.plans import Plan
from portable_fusions.spec import DTYPES, dtype_name
from portable_fusions.verify import gate, products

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
        trials = [
            *itertools.product(CASES, DTYPES, WIDTHS),
            *itertools.product(PRIMITIVES, DTYPES, WIDTHS[:1]),
        ]
        with warnings.catch_warnings(), modes.mode("auto"):
            warnings.filterwarnings("ignore", "portable_fusions")  # the table has each fault
            checks = [
                _check(where, *each) for each in display.progress(trials, f"Verifying {where}")
            ]
    status = "passed" if any(check["values_compared"] for check in checks) else "no kernels"
    if any(check["fault"] for check in checks):
        status = "failed"
    device, orders = describe_device(where), orders_found(where)
    return {"status": status, "device": device, "checks": checks, "orders_found": orders}


def _check(where: Device, case: Case, dtype: torch.dtype, width: int) -> dict[str, Any]:
    """Of several candidates for eager's arithmetic, one is enough."""
    obstacles.present()
    tensors = case.example(sampler(where, dtype), TOKENS, width)
    earlier = gate.faults(where)
    plan = case.fused.plan(tensors, case.numbers)
    kernel, reason, fault = plan.decision.kernel, plan.decision.reason, _fault(where, plan)
    # Another kernel may have taken the place of a retired one, as it does for a plug-in's.
    fault = fault or next((each for each in gate.faults(where) if each not in earlier), None)
    if not fault and products.NO_MIRROR in reason:  # another order is no fault, but wrong sums are
        with modes.mode("approximate"):
            fault = _fault(where, case.fused.plan(tensors, case.numbers))
    return {
        "op": case.name,
        "kernel": kernel or case.name,
        "dtype": dtype_name(dtype),
        "width": width,
        "values_compared": 0 if fault else plan.compared,
        "fault": fault,
        "skipped": None if kernel or fault else reason,
    }


def _fault(where: Device, plan: Plan) -> str | None:
    reason, faults = plan.decision.reason, [*gate.faults(where), backends.refusal(where)]
    return reason if not plan.is_final or any(each and each in reason for each in faults) else None


def show(document: dict[str, Any], console: Console) -> None:
    console.print(display.versions_line(document))
    console.print(display.device_line(document["device"]), style="bold")
    checks = document["checks"]
    if not checks:
        console.print(f"Nothing to verify: {document['device']['no_kernels_because']}.")
        return
    rows = [(c["op"], c["kernel"], c["dtype"], c["width"], _outcome(c)) for c in checks]
    console.print(display.table(("op", "kernel", "dtype", "width", "values"), rows))
    for each in document["orders_found"]:
        console.print(f"The registry lacks this order: {each}")
    if failed := sum(bool(check["fault"]) for check in checks):
        console.print(f"{failed} of {len(checks)} checks FAILED. The gate keeps such kernels out.")
    else:
        console.print(f"All {sum(not check['skipped'] for check in checks)} checks passed.")


def _outcome(check: dict[str, Any]) -> str:
    if check["skipped"]:
        return f"not used: {check['skipped']}"
    return check["fault"] or f"{check['values_compared']:,} identical"
