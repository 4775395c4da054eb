"""Devices that are not here. Their tensors live on the CPU, and their modules are stand-ins."""

import contextlib
from types import SimpleNamespace

import torch

from portable_fusions import backends, compat
from portable_fusions import device as devices
from portable_fusions.runtime import obstacles

PROPERTIES = {
    "cuda": {"major": 9, "minor": 0, "gcnArchName": "also declared for NVIDIA"},
    "rocm": {"major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-", "warp_size": 64},
    "xpu": {"architecture": 13136561920, "gpu_eu_count": 448, "max_work_group_size": 1024},
}


class Machine:
    """Two devices of a vendor. The first is current, and the CPU's tensors pass for the second's.

    The ``old`` API is torch 2.8's without its private calls; the new one has those, and XPU's
    capture query.
    """

    def __init__(self, monkeypatch, vendor, api="new"):
        self.current, self.capturing = 0, set()
        kind = "cuda" if vendor == "rocm" else vendor
        self.handle = torch.device(kind, 0 if vendor == "mps" else 1)
        self.module = SimpleNamespace(synchronize=lambda: None)
        if vendor != "mps":
            self._add_calls(vendor, can_capture=api == "new" or vendor != "xpu")
        private = {
            f"_C._{kind}_getDevice": lambda: self.current,
            f"_C._{kind}_getCurrentRawStream": lambda index: 100 + index,
        }
        found = private if api == "new" and vendor != "mps" else {}
        allocator, cpu = compat.allocator, torch.device("cpu")

        monkeypatch.setattr(compat, "_find", found.get)
        monkeypatch.setattr(compat, "allocator", lambda *layout: allocator(*layout[:-1], cpu))
        monkeypatch.setattr(torch.version, "hip", "7.2" if vendor == "rocm" else None)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_device_module", lambda _: self.module)
            self.device = devices.Device(self.handle)
        monkeypatch.setattr(devices, "_devices", {cpu: self.device, self.handle: self.device})
        monkeypatch.setattr(backends, "_found", {})
        monkeypatch.setattr(obstacles, "era", object())

    def _add_calls(self, vendor, can_capture):
        module, queue = self.module, "sycl_queue" if vendor == "xpu" else "cuda_stream"
        module.device = self._entered
        module.current_device = lambda: self.current
        module.current_stream = lambda handle: SimpleNamespace(**{queue: 100 + handle.index})
        module.get_device_properties = lambda _: SimpleNamespace(name="card", **PROPERTIES[vendor])
        if can_capture:
            module.is_current_stream_capturing = lambda: self.current in self.capturing

    @contextlib.contextmanager
    def _entered(self, handle):
        before, self.current = self.current, handle.index
        try:
            yield
        finally:
            self.current = before
