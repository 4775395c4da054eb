"""The gate: a kernel may run only after it has equalled eager on this device, in this process."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from portable_fusions import backends, bits, layout, locks, stock
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.kernels import launcher
from portable_fusions.spec import (
    Call,
    Kernel,
    Launch,
    Op,
    Scalars,
    Tensors,
    ToolchainError,
    Unsupported,
    View,
    dtype_name,
)

VERIFIED = "verified identical to eager on this device"
_LONGEST_PAUSE = 256  # calls between two attempts that give no verdict


class Deferred(Unsupported):
    """The kernel cannot be verified at this moment. No verdict is kept."""


class KernelFault(Exception):
    """A kernel differed from eager, or failed to compile or launch."""


class Mismatch(KernelFault):
    """A kernel ran, and differed from eager."""


class Signature(NamedTuple):
    """What a verdict is about: one binary on one device, and whatever steers eager's order."""

    op: Op
    kernel: Kernel
    device: Device
    dtypes: tuple[torch.dtype, ...]
    constants: tuple[tuple[str, Any], ...]
    facts: tuple[Hashable, ...]


@dataclass(frozen=True)
class Trial:
    """A call to hold a kernel to. Its outputs go to scratch memory laid out as ``call`` says."""

    op: Op
    kernel: Kernel
    device: Device
    call: Call
    launch: Launch
    tensors: Tensors = field(repr=False)
    scalars: Scalars
    settings: tuple[Hashable, ...] = ()

    @property
    def signature(self) -> Signature:
        constants = tuple(self.launch.constants.items())
        dtypes = tuple(view.dtype for view in self.call.inputs)
        facts = (*self.launch.facts, *self.settings, stock.eager().kernels)
        return Signature(self.op, self.kernel, self.device, dtypes, constants, facts)

    def replanned(self, **changes: Any) -> Trial:
        """The same trial, with these fields of its call changed."""
        call = dataclasses.replace(self.call, **changes)
        return dataclasses.replace(self, call=call, launch=self.kernel.plan(call))


_lock = locks.new()
_verdicts: dict[Signature, Any] = {}  # what its examination returned or, as a str, why it is out
_pauses: dict[Signature, tuple[int, int, str]] = {}  # calls to sit out, the next pause, and why


def admit(trial: Trial, examine: Callable[[Trial], Any] | None = None) -> Any:
    """Return if the kernel may run this call, verifying it first if its signature is new.

    ``examine`` takes the place of :func:`check`. It runs once, and its result is returned.
    Raises :class:`Unsupported` if it may not, and :class:`Deferred` if it may later.
    """
    signature = trial.signature
    if signature not in _verdicts:
        if trial.device.is_capturing():
            raise Deferred("not verified before graph capture: make one call outside it first")
        with _lock:
            if signature not in _verdicts:
                _judge(trial, examine or check)
    verdict = _verdicts[signature]
    if isinstance(verdict, str):
        raise Unsupported(verdict)
    return verdict


def _judge(trial: Trial, examine: Callable[[Trial], Any]) -> None:
    if reason := backends.refusal(trial.device):  # the toolchain has just failed another kernel
        raise Unsupported(reason)
    signature = trial.signature
    calls_left, pause, why = _pauses.get(signature, (0, 0, ""))
    if calls_left:  # a failed attempt is slow, so it must not happen on every call
        _pauses[signature] = (calls_left - 1, pause, why)
        raise Deferred(why)

    def postponed(cause: object) -> Deferred:
        why = f"{cause}: it is retried later"
        _pauses[signature] = (pause, min(2 * pause + 1, _LONGEST_PAUSE), why)
        return Deferred(why)

    try:
        _verdicts[signature] = examine(trial)
    except Deferred as cause:
        raise postponed(cause) from None
    except Unsupported as refusal:
        _verdicts[signature] = str(refusal)
    except ToolchainError as error:
        backends.disable(trial.device, str(error))
        _warn(f"running eager on {trial.device}: {error}")
        raise Unsupported(str(error)) from None
    except KernelFault as fault:
        if trial.kernel.has_rival and isinstance(fault, Mismatch):
            _verdicts[signature] = f"a candidate for {trial.kernel.rung} lacks eager's bits"
            return
        dtype = dtype_name(trial.call.out.dtype)
        _verdicts[signature] = reason = f"{trial.kernel.name} is retired for {dtype}: it {fault}"
        _warn(f"{reason}. Results on {trial.device} are unaffected.")
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise postponed("too little free memory to verify the kernel") from None


def _warn(message: str) -> None:
    warnings.warn(f"portable_fusions: {message}", RuntimeWarning, stacklevel=2)


def check(trial: Trial) -> int:
    """Hold the kernel to eager on the op's probes and then on the call itself.

    Returns the number of values compared, or raises :class:`KernelFault`. Keeps no verdict.
    """
    with trial.device.entered():
        compared = sum(compare(probe, "probe") for probe in probes(trial))
        return compared + compare(trial, "live")


def probes(live: Trial) -> Iterator[Trial]:
    """Trials of the live call's very binary on other data."""
    with live.device.entered():
        launcher.check_toolchain(backends.for_device(live.device).target)
    with torch.autocast("cpu", enabled=False):
        made = list(live.op.probes(live.call.out.dtype, live.launch.constants.get("WIDTH")))
    refit, facts = live.op.refit, live.launch.facts
    for on_host, scalars in made:
        pairs = zip(on_host, live.signature.dtypes, strict=True)
        tensors = tuple(tensor.to(live.tensors[0].device, dtype) for tensor, dtype in pairs)
        for fitted in refit(tensors, live.tensors, *facts) if refit and facts else [tensors]:
            yield _probe(live, fitted, scalars)


def _probe(live: Trial, tensors: Tensors, scalars: Scalars) -> Trial:
    inputs, dtype = tuple(map(layout.view_of, tensors)), live.call.out.dtype
    # Probes are fully aligned, so claiming less for the outputs selects the live alignment class.
    alignment = live.launch.constants["VECTOR"] * dtype.itemsize
    out, *others = (  # column slices
        View(shape, layout.dense((*shape[:-1], shape[-1] + 8), dtype).strides, dtype, alignment)
        for shape in live.op.shapes(*(view.shape for view in inputs))
    )
    probe = dataclasses.replace(live, tensors=tensors, scalars=scalars)
    probe = probe.replanned(out=out, inputs=inputs, others=tuple(others), stands_for=live.call)
    if probe.signature != live.signature:
        raise KernelFault("cannot be probed with the code that this call needs")
    return probe


def compare(trial: Trial, label: str) -> int:
    """Returns the number of values compared, or raises :class:`KernelFault`."""
    op, pairs = trial.op, []
    if trial.call.stands_for and trial.kernel.recording and op.statistics:
        statistics = op.statistics(*trial.tensors, *trial.scalars)
        recorded = _spoiled(statistics, statistics.stride())
        trial = dataclasses.replace(trial, launch=trial.kernel.recording(trial.launch, recorded))
        pairs.append(("statistics", recorded, statistics))
    pairs = [("outputs", *pair) for pair in outputs(trial)] + pairs
    for what, ours, eagers in pairs:
        if differing := bits.count_differences(ours, eagers):
            share = f"{differing:,} of {ours.numel():,}"
            raise Mismatch(f"differs from eager in {share} {label} {what}")
    return sum(ours.numel() for _, ours, _ in pairs)


def outputs(trial: Trial) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each of the kernel's results beside eager's."""
    expected = trial.op.expected(trial.tensors, trial.scalars)
    views = trial.call.outs
    if [(t.shape, t.dtype) for t in expected] != [(view.shape, view.dtype) for view in views]:
        raise KernelFault("would return another shape or dtype than eager")
    outs = tuple(_spoiled(t, view.strides) for t, view in zip(expected, views, strict=True))
    try:
        launcher.Runner(trial.launch, trial.call, trial.device)(outs, trial.tensors, trial.scalars)
    except Exception as error:
        if isinstance(error, ToolchainError) or is_out_of_memory(error):
            raise
        last_line = str(error).strip().rpartition("\n")[2]
        raise KernelFault(f"failed to run ({type(error).__name__}: {last_line})") from error
    return list(zip(outs, expected, strict=True))


def _spoiled(expected: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Scratch memory that is wrong everywhere: the allocator may hand back a right answer."""
    scratch = expected.new_empty_strided(expected.shape, strides)
    torch.bitwise_not(bits.as_integers(expected), out=bits.as_integers(scratch))
    return scratch
