"""The device layer: the only caller of ``torch.get_device_module``.

Everything is keyed on a tensor's own device, and has a sound answer where the device's module
lacks a call: the CPU, MPS, meta (no module at all), and XPU before torch 2.11.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.compat import graphs

GPU_TYPES = ("cuda", "xpu", "mps")
_MOST_LANES = 64
# The CPU's allocator, a driver that loads a kernel, and Level Zero raise a plain RuntimeError.
_NO_ROOM = (
    "out of memory",
    "can't allocate memory",
    "_ERROR_OUT_OF_DEVICE_MEMORY",
    "_ERROR_OUT_OF_HOST_MEMORY",
    "_ERROR_OUT_OF_RESOURCES",
)


_NO_CONTEXT = contextlib.nullcontext()


class HostEvent:
    """An event on the host's clock, for devices that run each op before it returns."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def elapsed_time(self, end: HostEvent) -> float:
        """Milliseconds until the other event, as torch's events count."""
        return (end._seconds - self._seconds) * 1e3


class Device:
    """One device. Get it from :func:`of`, which keeps a single instance for each."""

    def __init__(self, handle: torch.device) -> None:
        self.handle = handle
        self._module = _module_for(handle.type)
        self._current_index = compat.current_index_getter(handle, self._module)
        self._index = handle.index
        # ROCm presents as "cuda"; only the build tells the two apart.
        self.vendor = "rocm" if handle.type == "cuda" and torch.version.hip else handle.type

    def __str__(self) -> str:
        return str(self.handle)

    def _call(self, name: str, *args: Any, default: Any = None) -> Any:
        function = getattr(self._module, name, None)
        return default if function is None else function(*args)

    @functools.cached_property
    def _properties(self) -> Any:
        return self._call("get_device_properties", self.handle)

    @property
    def name(self) -> str:
        return str(getattr(self._properties, "name", self.handle.type.upper()))

    @property
    def architecture(self) -> str | None:
        """``sm90``, ``gfx942``, Intel's architecture number, or None where there is none."""
        properties = self._properties
        if properties is None:
            return None
        if self.vendor == "cuda":
            return f"sm{properties.major}{properties.minor}"
        if self.vendor == "rocm":
            return str(properties.gcnArchName).partition(":")[0]
        architecture = getattr(properties, "architecture", None)
        return None if architecture is None else str(architecture)

    @property
    def has_fp64(self) -> bool:
        return bool(getattr(self._properties, "has_fp64", True))  # some Intel GPUs do not

    @property
    def most_threads(self) -> int:
        """In one work-group."""
        return int(getattr(self._properties, "max_work_group_size", 1024))

    def can_launch(self, programs: int, warps: int) -> bool:
        """HIP and Intel's launcher count a launch's threads in 32 bits, and silently wrap."""
        return self.vendor == "cuda" or programs * warps * _MOST_LANES < 2**32

    @property
    def execution_units(self) -> int:
        """An Intel GPU's. Others pass for a Data Center GPU Max."""
        return int(getattr(self._properties, "gpu_eu_count", 512))

    def is_current(self) -> bool:
        return self._current_index() == self._index  # type: ignore[no-any-return]

    def entered(self) -> AbstractContextManager[Any]:
        """A context in which this is the current device."""
        context = self._call("device", self.handle, default=contextlib.nullcontext())
        return context  # type: ignore[no-any-return]

    def entered_if_needed(self) -> AbstractContextManager[Any]:
        """The same but quicker, around code that does not choose a device itself."""
        return _NO_CONTEXT if self.is_current() else self.entered()

    def current_stream(self) -> Any:
        """The device's current stream, or None if it has no streams."""
        return self._call("current_stream", self.handle)

    @functools.cached_property
    def raw_stream(self) -> Callable[[], int]:
        """Call it for the current stream as a kernel launcher wants it."""
        return compat.raw_stream_getter(self.handle, self._module)

    def is_on_default_stream(self) -> bool:
        """Where a launch that names no stream goes. Only CUDA and HIP have such launches."""
        return self.handle.type != "cuda" or self.raw_stream() == 0

    def is_capturing(self) -> bool:
        """Whether this device's current stream is being captured into a graph."""
        with self.entered_if_needed():
            return bool(self._call("is_current_stream_capturing", default=False))

    def synchronize(self) -> None:
        with self.entered():
            self._call("synchronize")

    def random_state(self) -> bytes:
        state = self._call("get_rng_state", self.handle, default=torch.get_rng_state())
        return bytes(state.tolist())

    def record_event(self) -> Any:
        """A timing event, recorded on this device's current stream."""
        with self.entered():
            on_device = self.handle.type != "cpu" and hasattr(self._module, "Event")
            event = self._module.Event(enable_timing=True) if on_device else HostEvent()
            event.record()
        return event

    def new_stream(self) -> Any:
        """From torch's pool of urgent streams, which a user's own seldom come from."""
        with self.entered():
            return self._module.Stream(priority=-1)

    @contextlib.contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """A context whose work goes to that stream, in order with the current one's."""
        with self.entered():
            current = self.current_stream()
            stream.wait_stream(current)
            with self._module.stream(stream):
                yield
            current.wait_stream(stream)

    @property
    def _graph_kind(self) -> Any:
        return getattr(self._module, f"{self.handle.type.upper()}Graph", None)

    @property
    def has_graphs(self) -> bool:
        return self._graph_kind is not None

    @property
    def _has_runtime_graphs(self) -> bool:
        return self.handle.type == "cuda" and compat.RELEASE < (2, 12) and bool(graphs.runtime())

    @property
    def capture_stops_draws(self) -> bool:
        """Whether other threads get an error from the device's generator during a capture."""
        if self.handle.type == "cuda":
            return compat.RELEASE < (2, 12) and not self._has_runtime_graphs
        return self.handle.type == "xpu"

    def new_graph(self) -> Any:
        if self._has_runtime_graphs:
            return graphs.RuntimeGraph(self.handle.index, self.raw_stream)
        return self._graph_kind()

    def begin_capture(self, graph: Any, pool: Any) -> None:
        """On the current stream. Where torch allows it, other threads may allocate and launch."""
        if "capture_error_mode" in inspect.signature(graph.capture_begin).parameters:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        else:
            graph.capture_begin(pool=pool)

    def replayable(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """A function that queues the work again: from a captured graph, if the device has them."""
        if not self.has_graphs:
            return work
        graph = self._graph_kind()
        with self.entered(), self._module.graph(graph):
            results = work()
        return lambda: (graph.replay(), results)  # the results' memory must stay theirs

    def release_cached_memory(self) -> None:
        with self.entered():
            self._call("empty_cache")

    def reset_peak_memory(self) -> None:
        self._call("reset_peak_memory_stats", self.handle)

    def peak_memory(self) -> int | None:
        """The most bytes held in tensors since the reset, or None if the device does not say."""
        return self._call("max_memory_allocated", self.handle)  # type: ignore[no-any-return]

    def free_memory(self) -> int | None:
        """Free bytes, or None if the device does not say."""
        try:
            free, _ = self._call("mem_get_info", self.handle, default=(None, None))
        except RuntimeError:  # some Intel GPUs have the call but not the counter
            return None
        return None if free is None else int(free)


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error)
    return isinstance(error, torch.OutOfMemoryError) or any(each in said for each in _NO_ROOM)


def _module_for(device_type: str) -> Any:
    try:
        return torch.get_device_module(device_type)
    except RuntimeError:
        return None


_devices: dict[torch.device, Device] = {}


def of(handle: torch.device) -> Device:
    """The device behind ``tensor.device``. This starts no driver."""
    return _devices.get(handle) or _devices.setdefault(handle, Device(handle))


def of_tensors(values: Iterable[Any]) -> set[Device]:
    """The devices of those values that are tensors."""
    return {of(each.device) for each in values if isinstance(each, torch.Tensor)}


def of_type(device_type: str) -> list[Device]:
    """This machine's accelerators of one type."""
    module = _module_for(device_type)
    if device_type == "cpu" or module is None or not module.is_available():
        return []
    return [of(torch.device(device_type, index)) for index in range(module.device_count())]


def available(other_types: Iterable[str] = ()) -> list[Device]:
    """This machine's GPUs, then any devices of the other types, then its CPU."""
    types = dict.fromkeys((*GPU_TYPES, *other_types))
    return [*(each for kind in types for each in of_type(kind)), of(torch.device("cpu"))]
