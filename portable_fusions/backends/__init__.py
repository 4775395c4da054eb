"""The kernel registry of each vendor, loaded when a tensor first turns up on its device."""

from __future__ import annotations

import importlib

from portable_fusions.device import Device
from portable_fusions.spec import Backend, Unsupported

REGISTRIES = {
    "cuda": "portable_fusions.backends.cuda",
    "rocm": "portable_fusions.backends.rocm",
    "xpu": "portable_fusions.backends.xpu",
}
OLDEST_TRITON = "3.4"


def for_device(device: Device) -> Backend:
    """The registry that serves the device. Raises :class:`Unsupported` if there is none."""
    found = _look_up(device)
    if isinstance(found, str):
        raise Unsupported(found)
    return found


def refusal(device: Device) -> str | None:
    """Why no registry serves the device, or None if one does."""
    found = _look_up(device)
    return found if isinstance(found, str) else None


def disable(device: Device, reason: str) -> None:
    """Stop offering kernels for the device, for the life of the process."""
    _found[device] = reason


_found: dict[Device, Backend | str] = {}


def _look_up(device: Device) -> Backend | str:
    return _found.get(device) or _found.setdefault(device, _load(device))


def _load(device: Device) -> Backend | str:
    if device.vendor not in REGISTRIES:
        return f"no kernels for {device.vendor} tensors: they need an NVIDIA, AMD or Intel GPU"
    if problem := triton_problem():
        return problem
    backend: Backend = importlib.import_module(REGISTRIES[device.vendor]).BACKEND
    return backend.refusal(device) or backend.tuned.get(device.architecture, backend)


def triton_problem() -> str | None:
    """Why the installed Triton cannot be used, or None if it can."""
    from packaging.version import Version

    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:  # a Triton built for another torch fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed: install the one that matches this torch"
        return f"Triton fails to import ({error}): install the one that matches this torch"
    if Version(version) < Version(OLDEST_TRITON):
        return f"Triton {version} is too old: {OLDEST_TRITON} or later is needed"
    return None
