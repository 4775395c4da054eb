"""The kernel registry of each vendor, loaded when a tensor first turns up on its device."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Iterable

from portable_fusions import device as devices
from portable_fusions.backends import plugins
from portable_fusions.backends.plugins import BUILT_IN, Plugin
from portable_fusions.backends.registry import Registry
from portable_fusions.device import Device
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.spec import Unsupported

OLDEST_TRITON = "3.4"
VARIABLE = "PORTABLE_FUSIONS_REGISTRY"


def for_device(device: Device) -> Registry:
    """The registry that serves the device. Raises :class:`Unsupported` if there is none."""
    found = _look_up(device)
    if isinstance(found, str):
        raise Unsupported(found)
    return found


def refusal(device: Device) -> str | None:
    """Why no registry serves the device, or None if one does."""
    found = _look_up(device)
    return found if isinstance(found, str) else None


def refusal_of_all(devices: Iterable[Device]) -> str | None:
    """Why no registry serves any of these devices, if there are some."""
    refusals = [*map(refusal, devices)]
    return refusals[0] if refusals and all(refusals) else None


def disable(device: Device, reason: str) -> None:
    """Stop offering kernels for the device, for the life of the process."""
    _found[device] = reason


def available() -> list[Device]:
    """This machine's GPUs, the devices that plugins add, and then its CPU."""
    return devices.available(each.name for each in plugins.load() if not each.problem)


def forced() -> str | None:
    """The registry that the user wants tried in place of each device's own."""
    name = os.environ.get(VARIABLE) or None
    if name not in (None, *BUILT_IN):
        valid = ", ".join(BUILT_IN)
        raise ValueError(f"unknown registry {name!r} in {VARIABLE}; valid registries: {valid}")
    return name


def built_in(name: str, device: Device) -> Registry:
    """What a built-in registry chooses for the device."""
    module = importlib.import_module(f"{__name__}.{name}")
    return module.registry(device)  # type: ignore[no-any-return]


_found: dict[Device, Registry | str] = {}


def _look_up(device: Device) -> Registry | str:
    if device not in _found:
        try:
            _found.setdefault(device, _load(device))
        except Unsupported as refusal:
            _found.setdefault(device, str(refusal))
    return _found[device]


def _load(device: Device) -> Registry:
    plugin = None if device.vendor in BUILT_IN else _plugin_for(device)
    if problem := triton_problem():
        raise Unsupported(problem)
    target = plugin.target if plugin else BUILT_IN[device.vendor]
    if plugin and not forced():
        return _of_plugin(plugin, device)
    name = forced() or device.vendor
    if name != device.vendor and not plugin:
        built_in(device.vendor, device)  # a device that its own registry refuses stays refused
    return dataclasses.replace(built_in(name, device), name=name, target=target)


def _plugin_for(device: Device) -> Plugin:
    found = plugins.warned_of(plugins.load(device.vendor))
    for plugin in found:
        if not plugin.problem:
            if reason := plugin.refuses(device.handle):
                raise Unsupported(reason)
            return plugin
    if found:
        raise Unsupported(found[0].complaint())
    raise Unsupported(
        f"no kernels for {device.vendor} tensors: they need an NVIDIA, AMD or Intel GPU"
    )


def _of_plugin(plugin: Plugin, device: Device) -> Registry:
    tuning = Tuning(plugin.lanes * plugin.warps, plugin.warps, plugin.lanes, guard="bits")
    like = built_in(plugin.sums_like, device) if plugin.sums_like else Registry(tuning)
    orders = like.layer_norms, like.rms_norms, like.sums
    return Registry(
        tuning, *orders, name=plugin.name, target=plugin.target, group_norms=like.group_norms
    )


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
