"""The gate: a kernel may run only after it has equalled eager on this device, in this process."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from portable_fusions import backends, costs
from portable_fusions.compat import locks
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.kernels import launcher
from portable_fusions.spec import Launch, ToolchainError, Unsupported
from portable_fusions.verify import bits, stock

Finding = TypeVar("Finding")

VERIFIED = "verified identical to eager on this device"
CAPTURING = "not verified before graph capture: make one call outside it first"


class Deferred(Unsupported):
    """The kernel cannot be verified at this moment. No verdict is kept."""


class KernelFault(Exception):
    """A kernel differed from eager, or failed to compile or launch."""


class Mismatch(KernelFault):
    """A kernel ran, and differed from eager."""


class Rejection(NamedTuple):
    """``is_fault`` unless it was a guess that was allowed to be wrong."""

    reason: str
    is_fault: bool = False


_lock = locks.new()
_verdicts: dict[tuple[Any, ...], Any] = {}  # what a question's examination found, or a Rejection


def filed(where: Device, question: Hashable) -> tuple[Any, ...]:
    return where, question, stock.eager().kernels


def verdict(where: Device, question: Hashable) -> Any:
    """None if it is still open."""
    return _verdicts.get(filed(where, question))


def rejection(where: Device, question: Hashable) -> str | None:
    found = verdict(where, question)
    return found.reason if isinstance(found, Rejection) else None


def faults(where: Device) -> list[str]:
    """Why each kernel or order that should have had eager's bits is out."""
    found = (each for key, each in list(_verdicts.items()) if key[0] is where)
    return [each.reason for each in found if isinstance(each, Rejection) and each.is_fault]


def reject(where: Device, question: Hashable, name: str, fault: str, *, has_rival: bool) -> None:
    """For good. A candidate that ``has_rival`` may well be wrong, and gives no warning."""
    if has_rival:
        found = Rejection(f"a candidate for {name} lacks eager's bits")
    else:
        found = Rejection(f"{name} is retired: it {fault}", is_fault=True)
    _verdicts[filed(where, question)] = found
    if found.is_fault:
        _warn(f"{found.reason}. Results on {where} are unaffected.")


def admit(
    where: Device,
    question: Hashable,
    name: str,
    examine: Callable[[], Finding],
    *,
    has_rival: bool = False,
) -> Finding:
    """What ``examine`` finds. It runs once for each question, and raises a :class:`KernelFault`.

    This raises :class:`Unsupported` if the answer is no, or :class:`Deferred` if it has none yet.
    """
    if verdict(where, question) is None:
        if where.is_capturing():
            raise Deferred(CAPTURING)
        with _lock:
            if verdict(where, question) is None:
                with costs.spent("checks", f"{name} on {where}") as result:
                    _judge(where, question, name, examine, has_rival)
                    result.append(rejection(where, question) or VERIFIED)
    found = verdict(where, question)
    if isinstance(found, Rejection):
        raise Unsupported(found.reason)
    return found  # type: ignore[no-any-return]


def _judge(
    where: Device, question: Hashable, name: str, examine: Callable[[], Any], has_rival: bool
) -> None:
    if reason := backends.refusal(where):  # the toolchain has just failed another kernel
        raise Unsupported(reason)
    try:
        with where.entered():
            found = examine()
        _verdicts[filed(where, question)] = found
    except Deferred:
        raise
    except Unsupported as refusal:
        _verdicts[filed(where, question)] = Rejection(str(refusal))
    except ToolchainError as error:
        backends.disable(where, str(error))
        _warn(f"running eager on {where}: {error}")
        raise Unsupported(str(error)) from None
    except KernelFault as fault:
        reject(
            where, question, name, str(fault), has_rival=has_rival and isinstance(fault, Mismatch)
        )
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise Deferred("too little free memory to verify the kernel") from None


def _warn(message: str) -> None:
    warnings.warn(f"portable_fusions: {message}", RuntimeWarning, stacklevel=2)


def require_launchable(where: Device, launch: Launch) -> None:
    if not where.can_launch(launch.programs, launch.options["num_warps"]):
        raise Unsupported("the launch has more threads than this device counts in 32 bits")


def binary(where: Device, launch: Launch) -> launcher.Binary:
    return launcher.binary(launch, where, backends.for_device(where).target)


def attempt(work: Callable[[], Finding]) -> Finding:
    """For work that starts kernels, whose failure is theirs and not the caller's."""
    try:
        return work()
    except Exception as error:
        if isinstance(error, ToolchainError) or is_out_of_memory(error):
            raise
        last_line = str(error).strip().rpartition("\n")[2]
        raise KernelFault(f"failed to run ({type(error).__name__}: {last_line})") from error


def run(where: Device, launch: Launch, memory: Mapping[Hashable, torch.Tensor]) -> None:
    addresses = {None: 0, **{buffer: tensor.data_ptr() for buffer, tensor in memory.items()}}
    attempt(lambda: binary(where, launch).run(launch, addresses))


def compare(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], what: str) -> int:
    """Holds each result to eager's, and returns the number of values."""
    compared = 0
    for ours, eagers in pairs:
        if (ours.shape, ours.dtype) != (eagers.shape, eagers.dtype):
            raise KernelFault("would return another shape or dtype than eager")
        if differing := bits.count_differences(ours, eagers):
            raise Mismatch(f"differs from eager in {differing:,} of {ours.numel():,} {what}")
        compared += ours.numel()
    return compared
