"""The gates for a kernel that takes the place of the vendor's BLAS: its bits, and its speed.

How the BLAS sums depends on the shape, on the library's version and on its settings, and it does
not say. So the order is found by trying, and finding none is no fault.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from portable_fusions import bits, compat, gate, modes
from portable_fusions.device import Device
from portable_fusions.gate import Trial
from portable_fusions.kernels.launcher import Runner
from portable_fusions.spec import Decision, Launch, Unsupported, first_line

NO_MIRROR = "the BLAS sums this shape in an order that the kernel cannot mirror"
_MOST_SLICES = 32
_ROUNDS = 7
_GAPS_MS = 0.005  # between eager's kernels, which a captured graph would close; measured on an H100
_CACHE_BYTES = 2**26
_REFERENCE_BYTES = 2**25  # of fp64 weights at a time


class Finding(NamedTuple):
    """``error`` is None for identical bits, and otherwise the kernel's and eager's."""

    slices: tuple[int, ...]
    error: tuple[float, float] | None
    speedup: float


def admit(trial: Trial) -> tuple[Launch, Decision]:
    """The launch that may run this call. Raises :class:`Unsupported` as ``gate.admit`` does."""
    if compat.blas_tunes_itself():
        raise Unsupported("TunableOp may change how the BLAS sums")
    settings = (modes.current().name, *compat.blas_settings())
    found: Finding = gate.admit(dataclasses.replace(trial, settings=settings), _examine)
    launch, speed = trial.replanned(slices=found.slices).launch, f"{found.speedup:.2f}x its speed"
    if found.error is None:
        counts = " and ".join(map(str, dict.fromkeys(found.slices)))
        split = f", summing K in {counts} slices as the BLAS does" * any(
            n > 1 for n in found.slices
        )
        return launch, Decision(trial.kernel.name, f"{gate.VERIFIED}{split}, at {speed}")
    ours, eagers = found.error
    reason = f"approximate: error {ours:.1e} against fp64, where eager has {eagers:.1e}, at {speed}"
    return launch, Decision(trial.kernel.name, reason, ours)


def _examine(trial: Trial) -> Finding:
    with trial.device.entered():
        error = None
        if exact := mirroring(trial):
            trial = exact
            gate.check(trial)
        elif modes.current().name == "approximate":
            error = bounded_error(trial)
        else:
            raise Unsupported(NO_MIRROR)
        runner = Runner(trial.launch, trial.call, trial.device)
        speedup = measure_speedup(
            trial.device,
            functools.partial(trial.op.expected, trial.tensors, trial.scalars),
            functools.partial(runner, None, trial.tensors, trial.scalars),
        )
    if speedup <= 1:
        raise Unsupported(f"one launch has {speedup:.2f}x eager's speed on this shape")
    return Finding(trial.call.slices, error, speedup)


def mirroring(trial: Trial) -> Trial | None:
    """The trial with K sliced as the BLAS slices it, going by the op's first probe, or None."""
    probe, results = next(gate.probes(trial)), trial.op.results
    candidates = {n: probe.replanned(slices=(n,) * results) for n in range(_MOST_SLICES, 0, -1)}
    orders = {candidate.launch.numbers: n for n, candidate in candidates.items()}
    found: dict[int, int] = {}  # for each result
    for slices in sorted(orders.values()):
        for position, pair in enumerate(gate.outputs(candidates[slices])):
            if not bits.count_differences(*pair):
                found.setdefault(position, slices)
        if len(found) == results:
            return trial.replanned(slices=tuple(found[position] for position in range(results)))
    return None


def bounded_error(trial: Trial) -> tuple[float, float]:
    """The worst ``|result - exact| / |exact|``, in the 2-norm, for the kernel and for eager.

    The first probe is left out: its sums cancel, so every order is far from exact there.
    """
    worst, epsilon = (0.0, 0.0), torch.finfo(trial.call.out.dtype).eps
    for each in itertools.chain(itertools.islice(gate.probes(trial), 1, None), [trial]):
        result, expected = (torch.cat(parts, -1) for parts in zip(*gate.outputs(each), strict=True))
        exact = _in_fp64(each)
        result, expected = result.to(exact.device), expected.to(exact.device)
        finite = exact.isfinite() & expected.isfinite()
        size = float(exact[finite].norm()) or 1.0
        ours, eagers = (float((t - exact)[finite].norm()) / size for t in (result, expected))
        if not ours <= max(epsilon, 2 * eagers):
            raise gate.KernelFault(f"has an error of {ours:.1e}, where eager has {eagers:.1e}")
        worst = max(worst, (ours, eagers))
    return worst


def _in_fp64(trial: Trial) -> torch.Tensor:
    """The results side by side."""
    x, *weights = (each if trial.device.has_fp64 else each.cpu() for each in trial.tensors)
    columns, depth = trial.call.out.shape[-1], x.shape[-1]
    count = -(-16 * depth * columns // _REFERENCE_BYTES)
    stacked = 2 if len(weights) == 1 else 1  # a packed weight holds two
    stacks = [weight.view(stacked, -1, depth).tensor_split(count, 1) for weight in weights]
    pieces = [
        trial.op.expected((x.double(), *(part.double().flatten(0, 1) for part in parts)), ())
        for parts in zip(*stacks, strict=True)
    ]
    return torch.cat([piece for result in zip(*pieces, strict=True) for piece in result], -1)


def measure_speedup(where: Device, eager: Callable[[], Any], fused: Callable[[], Any]) -> float:
    """By the device's own time, with cold caches, as in decoding. The host gains in any case."""
    filler = torch.zeros(_CACHE_BYTES // 4, dtype=torch.float32, device=where.handle)
    fused()
    events = []
    for work in (eager, fused) * _ROUNDS:
        filler.expand(16, -1).sum()  # also keeps the device busy until the host has queued the work
        start = where.record_event()
        work()
        events.append((start, where.record_event()))
    events[-1][1].synchronize()
    try:
        times = [float(start.elapsed_time(end)) for start, end in events]
    except RuntimeError as error:  # now and then, Level Zero has no time for an event
        raise gate.Deferred(f"the device gave no timing ({first_line(error)})") from None
    return (statistics.median(times[0::2]) - _GAPS_MS) / statistics.median(times[1::2])
