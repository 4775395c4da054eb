"""The device layer, on real devices and on modules that lack calls."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from portable_fusions import backends, compat
from portable_fusions import device as devices


def faked(monkeypatch, name, hip=None, **calls):
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(**calls))
    monkeypatch.setattr(compat, "_find", lambda path, default=None: default)  # the public API only
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(backends, "_found", {})
    return devices.Device(torch.device(name))


def with_properties(**properties):
    return {"get_device_properties": lambda _: SimpleNamespace(name="card", **properties)}


@pytest.mark.parametrize(
    ("name", "hip", "properties", "vendor", "architecture", "target"),
    [
        ("cuda:0", None, {"major": 9, "minor": 0, "gcnArchName": "x"}, "cuda", "sm90", "cuda"),
        ("cuda:0", "7.0", {"gcnArchName": "gfx942:sramecc+:xnack-"}, "rocm", "gfx942", "hip"),
        ("xpu:0", None, {"architecture": 13136561920}, "xpu", "13136561920", "xpu"),
    ],
)
def test_vendor_picks_the_registry(
    monkeypatch, name, hip, properties, vendor, architecture, target
):
    pytest.importorskip("triton")
    where = faked(monkeypatch, name, hip, **with_properties(**properties))
    assert (where.vendor, where.architecture, where.name) == (vendor, architecture, "card")
    assert backends.for_device(where).target == target


def test_a_gpu_older_than_triton_supports_is_refused(monkeypatch):
    pytest.importorskip("triton")
    where = faked(monkeypatch, "cuda:0", **with_properties(major=6, minor=1))
    assert "sm61" in backends.refusal(where)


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


def test_capture_is_asked_of_the_tensors_device(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def enter(handle):
        current.append(handle.index)
        yield
        current.pop()

    where = faked(
        monkeypatch,
        "xpu:1",
        device=enter,
        current_device=lambda: current[-1],
        is_current_stream_capturing=lambda: current[-1] == 1,
    )
    assert where.is_capturing()
    assert not where.is_current()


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
