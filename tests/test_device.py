"""The device layer, on real devices and on modules that lack calls."""

from types import SimpleNamespace

import pytest
import torch

from portable_fusions import backends, compat
from portable_fusions import device as devices
from tests.support.devices import PROPERTIES, Machine


def faked(monkeypatch, name):
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace())
    monkeypatch.setattr(compat, "_find", lambda path, default=None: default)  # the public API only
    return devices.Device(torch.device(name))


@pytest.mark.parametrize(
    ("vendor", "architecture", "target"),
    [("cuda", "sm90", "cuda"), ("rocm", "gfx942", "hip"), ("xpu", "13136561920", "xpu")],
)
def test_vendor_picks_the_registry(vendor, architecture, target, monkeypatch):
    pytest.importorskip("triton")
    where = Machine(monkeypatch, vendor).device
    assert (where.vendor, where.architecture, where.name) == (vendor, architecture, "card")
    assert (backends.for_device(where).name, backends.for_device(where).target) == (vendor, target)


@pytest.mark.parametrize("forced", ["", "xpu"])
def test_a_gpu_older_than_triton_supports_is_refused(forced, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv(backends.VARIABLE, forced)
    monkeypatch.setitem(PROPERTIES, "cuda", {"major": 6, "minor": 1})
    assert "sm61" in backends.refusal(Machine(monkeypatch, "cuda").device)


@pytest.mark.parametrize("name", ["cpu", "meta", "mps:0", "xpu:0"])
def test_missing_calls_have_sound_answers(name, monkeypatch):
    is_real = name in ("cpu", "meta")
    where = devices.of(torch.device(name)) if is_real else faked(monkeypatch, name)
    with where.entered():
        where.current_stream()
        where.synchronize()
    assert where.is_current()
    assert not where.is_capturing()
    assert (where.architecture, where.free_memory()) == (None, None)
    assert where.record_event().elapsed_time(where.record_event()) >= 0


@pytest.mark.gpu
def test_streams_and_events_of_a_real_gpu(device):
    where, module = devices.of(device), torch.get_device_module(device)
    default, side = where.raw_stream(), module.Stream()
    with module.stream(side):
        assert where.current_stream() == side
        assert where.raw_stream() != default
    start, end = where.record_event(), where.record_event()
    end.synchronize()
    assert start.elapsed_time(end) >= 0
