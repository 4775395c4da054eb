"""Captures work on a device as a chain of graphs, which share one pool of memory."""

from __future__ import annotations

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.device import Device

_pools: weakref.WeakValueDictionary[Device, Pool] = weakref.WeakValueDictionary()
_lock = threading.Lock()
_broken: list[Any] = []  # torch's allocators can go on pointing at a graph whose capture failed


def pool_of(where: Device) -> Pool:
    """The device's pool, which lasts while someone holds it."""
    with _lock:
        return _pools.get(where) or _pools.setdefault(where, Pool(where))


class Pool:
    """Its graphs use each other's memory, so they take turns, and none keeps data for its next."""

    def __init__(self, where: Device) -> None:
        self._where = where
        self._lock = threading.Lock()
        self._last_stream: Any = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        # The BLAS keeps a workspace for each stream, which must lie in the pool of its graphs.
        self._stream = self._where.new_stream()
        # Torch drops a pool with its last graph, so one is always kept.
        self._anchor = self._where.new_graph()
        with self._where.on_stream(self._stream), _without_collection():
            self._where.begin_capture(self._anchor, None)
            torch.zeros(1, device=self._where.handle)
            self._anchor.capture_end()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Capture and replay only in here. The work queues behind the last turn's."""
        with self._lock, self._where.entered():
            stream = self._where.current_stream()
            if self._last_stream is not None and stream != self._last_stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream
            yield

    def capture(self, work: Callable[[Callable[[], None]], None]) -> list[Any]:
        """The graphs of ``work(cut)``, which ends one and begins the next by calling ``cut``."""
        graphs: list[Any] = []

        def begin() -> None:
            graphs.append(self._where.new_graph())
            self._where.begin_capture(graphs[-1], self._anchor.pool())

        def cut() -> None:
            graphs[-1].capture_end()
            begin()

        with self._where.on_stream(self._stream), _without_collection():
            try:
                begin()
                work(cut)
                graphs[-1].capture_end()
            except BaseException:
                self._recover(graphs[-1])
                raise
        return graphs

    def _recover(self, graph: Any) -> None:
        """Leave the device usable, after an error that may have spoilt the capture."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Graph is empty")
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
                return
        _broken.append(graph)
        compat.abandon_capture(self._where.handle, self._anchor.pool())
        self._start_afresh()  # the random generator refuses to draw until some capture ends well


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying some other graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
