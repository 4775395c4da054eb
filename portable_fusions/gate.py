"""The gate: a kernel may run only after it has equalled eager on this device, in this process."""

from __future__ import annotations

import threading
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from portable_fusions import backends, bits, layout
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

_LONGEST_PAUSE = 256  # calls between two attempts while memory is short


class Deferred(Unsupported):
    """The kernel cannot be verified at this moment. No verdict is kept."""


class KernelFault(Exception):
    """A kernel differed from eager, or failed to compile or launch."""


class Signature(NamedTuple):
    """What a verdict is about: one binary on one device."""

    op: Op
    kernel: Kernel
    device: Device
    dtypes: tuple[torch.dtype, ...]
    constants: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Trial:
    """A call to hold a kernel to. Its output goes to scratch memory laid out like ``call.out``."""

    op: Op
    kernel: Kernel
    device: Device
    call: Call
    launch: Launch
    tensors: Tensors = field(repr=False)
    scalars: Scalars

    @property
    def signature(self) -> Signature:
        constants = tuple(self.launch.constants.items())
        dtypes = tuple(view.dtype for view in self.call.inputs)
        return Signature(self.op, self.kernel, self.device, dtypes, constants)


_lock = threading.RLock()
_verdicts: dict[Signature, str | None] = {}  # None if it passed, else why it is retired
_pauses: dict[Signature, tuple[int, int]] = {}  # calls left to sit out, and the next pause


def admit(trial: Trial) -> None:
    """Return if the kernel may run this call, verifying it first if its signature is new.

    Raises :class:`Unsupported` if it may not, and :class:`Deferred` if it may later.
    """
    signature = trial.signature
    if signature not in _verdicts:
        if trial.device.is_capturing():
            raise Deferred("not verified before graph capture: make one call outside it first")
        with _lock:
            if signature not in _verdicts:
                _judge(trial)
    if fault := _verdicts[signature]:
        raise Unsupported(fault)


def _judge(trial: Trial) -> None:
    if reason := backends.refusal(trial.device):  # the toolchain has just failed another kernel
        raise Unsupported(reason)
    signature = trial.signature
    short_of_memory = Deferred("too little free memory to verify the kernel: it is retried later")
    calls_left, pause = _pauses.get(signature, (0, 0))
    if calls_left:  # running out of memory is slow, so it must not happen on every call
        _pauses[signature] = (calls_left - 1, pause)
        raise short_of_memory
    try:
        check(trial)
    except ToolchainError as error:
        backends.disable(trial.device, str(error))
        _warn(f"running eager on {trial.device}: {error}")
        raise Unsupported(str(error)) from None
    except KernelFault as fault:
        dtype = dtype_name(trial.call.out.dtype)
        _verdicts[signature] = reason = f"{trial.kernel.name} is retired for {dtype}: it {fault}"
        _warn(f"{reason}. Results on {trial.device} are unaffected.")
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        _pauses[signature] = (pause, min(2 * pause + 1, _LONGEST_PAUSE))
        raise short_of_memory from None
    else:
        _verdicts[signature] = None


def _warn(message: str) -> None:
    warnings.warn(f"portable_fusions: {message}", RuntimeWarning, stacklevel=2)


def check(trial: Trial) -> int:
    """Hold the kernel to eager on the op's probes and then on the call itself.

    Returns the number of values compared, or raises :class:`KernelFault`. Keeps no verdict.
    """
    with trial.device.entered():
        launcher.check_toolchain(backends.for_device(trial.device).target)
        with torch.autocast("cpu", enabled=False):
            width = trial.launch.constants.get("WIDTH")
            probes = list(trial.op.probes(trial.call.out.dtype, width))
        compared = sum(_compare(_probe(trial, *probe), "probe", record=True) for probe in probes)
        return compared + _compare(trial, "live", record=False)


def _probe(live: Trial, tensors: Tensors, scalars: Scalars) -> Trial:
    """A trial of the live call's very binary on other data, writing into a column slice."""
    dtypes = live.signature.dtypes
    tensors = tuple(t.to(live.device.handle, d) for t, d in zip(tensors, dtypes, strict=True))
    *outer, width = shape = live.op.shape(*(tuple(tensor.shape) for tensor in tensors))
    dtype = live.call.out.dtype
    # Probes are fully aligned, so claiming less for the output selects the live alignment class.
    alignment = live.launch.constants["VECTOR"] * dtype.itemsize
    out = View(shape, layout.dense((*outer, width + 8), dtype).strides, dtype, alignment)
    call = Call(out, tuple(map(layout.view_of, tensors)), live.op.results)
    probe = Trial(live.op, live.kernel, live.device, call, live.kernel.plan(call), tensors, scalars)
    if probe.signature != live.signature:
        raise KernelFault("cannot be probed with the code that this call needs")
    return probe


def _compare(trial: Trial, label: str, *, record: bool) -> int:
    op, launch, view = trial.op, trial.launch, trial.call.out
    expected = op.expected(trial.tensors, trial.scalars)
    if any((each.shape, each.dtype) != (view.shape, view.dtype) for each in expected):
        raise KernelFault("would return another shape or dtype than eager")
    outs = tuple(_spoiled(each, view.strides) for each in expected)
    pairs = [("outputs", *pair) for pair in zip(outs, expected, strict=True)]
    if record and trial.kernel.recording and op.statistics:
        statistics = op.statistics(*trial.tensors, *trial.scalars)
        recorded = _spoiled(statistics, statistics.stride())
        launch = trial.kernel.recording(launch, recorded)
        pairs.append(("statistics", recorded, statistics))
    try:
        launcher.Runner(launch, trial.call, trial.device)(outs, trial.tensors, trial.scalars)
    except Exception as error:
        if isinstance(error, ToolchainError) or is_out_of_memory(error):
            raise
        last_line = str(error).strip().rpartition("\n")[2]
        raise KernelFault(f"failed to run ({type(error).__name__}: {last_line})") from error
    for what, ours, eagers in pairs:
        if differing := bits.count_differences(ours, eagers):
            share = f"{differing:,} of {ours.numel():,}"
            raise KernelFault(f"differs from eager in {share} {label} {what}")
    return sum(ours.numel() for _, ours, _ in pairs)


def _spoiled(expected: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Scratch memory that is wrong everywhere: the allocator may hand back a right answer."""
    scratch = expected.new_empty_strided(expected.shape, strides)
    torch.bitwise_not(bits.as_integers(expected), out=bits.as_integers(scratch))
    return scratch
