"""What ``compare`` does for every kind of model: contenders that share weights take turns."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from portable_fusions import backends
from portable_fusions.cli import display
from portable_fusions.cli.common import UsageError
from portable_fusions.cli.workloads import timing
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.spec import first_line


class Run(NamedTuple):
    seconds: float
    peak_bytes: int | None
    result: Any


def twin(model: Any) -> Any:
    shared = (*model.parameters(), *model.buffers())
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})


def sha256(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy().data).hexdigest()


def run(
    where: Device,
    labels: Sequence[str],
    rounds: int,
    doing: str,
    attempt: Callable[[str, bool], Any],
    keep: Callable[[Any], Any],
    warm_ups: Sequence[str] = (),
) -> dict[str, list[Run]]:
    """Each contender's first call, and then its timed runs. A-B-B-A order cancels a card's drift.

    ``attempt(label, is_first)`` is timed. ``keep`` then takes its result off the device.
    ``warm_ups`` run after the first calls, and are left out.
    """
    runs: dict[str, list[Run]] = {label: [] for label in labels}
    order = [*labels, *warm_ups, *[*labels, *reversed(labels)] * rounds]
    title = doing.capitalize() if backends.refusal(where) else f"Verifying kernels and {doing}"
    for label in display.progress(order, title):
        where.reset_peak_memory()
        try:
            work = functools.partial(attempt, label, not runs[label])
            seconds, result = timing.wall_seconds(where, work)
        except Exception as error:
            if label == "patched" or is_out_of_memory(error):
                raise
            raise UsageError(f"the {label} model cannot run this: {first_line(error)}") from error
        runs[label].append(Run(seconds, where.peak_memory(), keep(result)))
        del result
    for label in warm_ups:
        del runs[label][1]
    return runs


def peaks(runs: list[Run]) -> dict[str, int | None]:
    first, *timed = runs
    return {
        "first_call_peak_bytes": first.peak_bytes,
        "peak_bytes": max(run.peak_bytes or 0 for run in timed) or None,
    }


def describe(run: dict[str, Any], outputs: str, *, cold: bool = False) -> list[str]:
    """What any contender's summary says of its first call, its memory and its outputs."""
    facts = [f"{'cold ' if cold else ''}first call {run['first_call_s']:.1f} s"]
    if run["peak_bytes"]:
        facts.append(f"peak memory {run['peak_bytes'] / 2**20:,.0f} MiB")
    if share := run["differing_share"]:
        facts.append(f"{100 * share:.3g}% of {outputs} differ")
    return facts
