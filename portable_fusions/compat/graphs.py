"""Graphs made by the CUDA or HIP runtime itself, which leave torch's random generator alone.

Before torch 2.12, its own graph takes the device's generator for as long as a capture lasts, and
any other thread that draws from it gets an error.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_int, c_ulonglong, c_void_p
from typing import Any

import torch

_THIS_THREAD_ONLY = 1  # others may allocate and launch during the capture
_FREE_ON_LAUNCH = 1  # what the cudaMallocAsync allocator has left from the last replay
_PARAMETERS: dict[str, list[Any]] = {
    "StreamBeginCapture": [c_void_p, c_int],
    "StreamEndCapture": [c_void_p, POINTER(c_void_p)],
    "GraphInstantiateWithFlags": [POINTER(c_void_p), c_void_p, c_ulonglong],
    "GraphLaunch": [c_void_p, c_void_p],
    "GraphDestroy": [c_void_p],
    "GraphExecDestroy": [c_void_p],
    "GetLastError": [],
    "GetErrorString": [c_int],
}


@functools.cache
def runtime() -> dict[str, Any] | None:
    """Those functions in the runtime that torch has loaded, or None if it hides them."""
    library, prefix = ctypes.CDLL(torch._C.__file__), "hip" if torch.version.hip else "cuda"
    functions = {name: getattr(library, prefix + name, None) for name in _PARAMETERS}
    for name, function in functions.items():
        if function is None:
            return None
        function.argtypes = _PARAMETERS[name]
        function.restype = ctypes.c_char_p if name == "GetErrorString" else c_int
    return functions


class RuntimeGraph:
    """As much of ``torch.cuda.CUDAGraph`` as a replay needs. It cannot hold a random draw."""

    def __init__(self, index: int, stream: Callable[[], int]) -> None:
        self._index, self._stream, self._functions = index, stream, runtime() or {}
        self._executable, self._is_capturing = c_void_p(), False
        self._launch = self._functions["GraphLaunch"]
        self._pool: Any = None

    def pool(self) -> Any:
        return self._pool

    def capture_begin(self, pool: Any) -> None:
        self._pool = pool = pool or torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentStreamToPool(self._index, pool)
        self._is_capturing = True
        weakref.finalize(self, _free, self._executable, self._index, pool).atexit = False
        self._call("StreamBeginCapture", self._stream(), _THIS_THREAD_ONLY)

    def capture_end(self) -> None:
        """It ends the capture even where it raises."""
        if not self._is_capturing:
            raise RuntimeError("no capture is under way")
        graph, self._is_capturing = c_void_p(), False
        try:
            self._call("StreamEndCapture", self._stream(), byref(graph))
        finally:
            torch._C._cuda_endAllocateToPool(self._index, self._pool)
        try:
            self._call("GraphInstantiateWithFlags", byref(self._executable), graph, _FREE_ON_LAUNCH)
        finally:
            self._functions["GraphDestroy"](graph)

    def replay(self) -> None:
        if code := self._launch(self._executable, self._stream()):
            self._fail("GraphLaunch", code)

    def _call(self, name: str, *arguments: Any) -> None:
        if code := self._functions[name](*arguments):
            self._fail(name, code)

    def _fail(self, name: str, code: int) -> None:
        self._functions["GetLastError"]()  # or torch's next launch would report it
        raise RuntimeError(f"{name}: {self._functions['GetErrorString'](code).decode()}")


def _free(executable: c_void_p, index: int, pool: Any) -> None:
    if executable:
        (runtime() or {})["GraphExecDestroy"](executable)
    torch._C._cuda_releasePool(index, pool)


def abandon(graph: Any, device: torch.device, pool: Any) -> None:
    """Tell the allocator that a failed capture is over. Otherwise it holds on to freed memory."""
    for name in () if isinstance(graph, RuntimeGraph) else ("endAllocateToPool", "releasePool"):
        try:
            getattr(torch._C, f"_{device.type}_{name}")(device.index, pool)
        except (AttributeError, TypeError, RuntimeError):  # torch lacks it, or has seen to it
            return
