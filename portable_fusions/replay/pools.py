"""Captures work on a device as a chain of graphs, which share one pool of memory."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from portable_fusions import compat
from portable_fusions.compat import locks
from portable_fusions.compat.graphs import abandon
from portable_fusions.device import Device, is_out_of_memory
from portable_fusions.spec import Unsupported, first_line

Result = TypeVar("Result")
Work = Callable[[Callable[[], None]], Any]

_pools: dict[Device, Pool] = {}


def pool_of(where: Device) -> Pool:
    """It lasts as long as the process, since the BLAS keeps a workspace in it for its stream."""
    return _pools.get(where) or _pools.setdefault(where, Pool(where))


class Pool:
    """Its graphs use each other's memory, so they take turns, and none keeps data for its next."""

    def __init__(self, where: Device) -> None:
        self._where = where
        self._lock, self._this_thread = locks.new(), threading.local()
        self._last_stream: Any = None
        self._last_handle: int | None = None
        self._stream: Any = None  # for capturing
        self._anchor: Any = None  # torch drops a pool with its last graph, so one is always kept
        self._spoilt: list[Any] = []  # torch's allocators can go on pointing at a failed graph

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Capture and replay only in here. The work queues behind the last turn's."""
        with self._lock, self._where.entered_if_needed():
            if (handle := self._where.raw_stream()) != self._last_handle:
                stream = self._where.current_stream()
                if self._last_stream is not None:
                    stream.wait_stream(self._last_stream)
                self._last_stream, self._last_handle = stream, handle
            self._this_thread.is_in_turn = True
            try:
                yield
            finally:
                self._this_thread.is_in_turn = False

    def is_in_turn(self) -> bool:
        """Whether this thread is, as in a signal's handler. It then cannot take another."""
        return getattr(self._this_thread, "is_in_turn", False)

    def capture(self, work: Work) -> list[Any]:
        """The graphs of ``work(cut)``, which ends one and begins the next by calling ``cut``."""
        if self._anchor is None:
            self._start_afresh()
        return self._capture(work, self._anchor.pool())

    def _start_afresh(self) -> None:
        self._stream, self._anchor = self._where.new_stream(), None
        scratch = torch.empty(1, device=self._where.handle)
        [self._anchor] = self._capture(lambda cut: scratch.zero_(), None)  # never replayed

    def _capture(self, work: Work, pool: Any) -> list[Any]:
        graphs: list[Any] = []

        def begin() -> None:
            graphs.append(self._where.new_graph())
            self._where.begin_capture(graphs[-1], pool)

        def cut() -> None:
            graphs[-1].capture_end()
            begin()

        with self._where.on_stream(self._stream):
            try:
                begin()
                work(cut)
                graphs[-1].capture_end()
            except BaseException:
                self._recover(graphs[-1], pool)
                raise
        return graphs

    def _recover(self, graph: Any, pool: Any) -> None:
        """Leave the device usable, after an error that may have spoilt the capture."""
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.filterwarnings("ignore", ".*Graph is empty")
            graph.capture_end()
            return
        self._spoilt.append(graph)
        if self._anchor is not None:
            abandon(graph, self._where.handle, pool)
            self._start_afresh()  # the random generator draws again once a capture has ended well


def unsteady(where: Device) -> str | None:
    """Why a graph could not stand for later calls."""
    if compat.is_autocasting(where.handle.type):
        return "autocast is on"
    if compat.blas_tunes_itself():
        return "TunableOp may choose other kernels than a capture holds"
    return None


def obstacle(where: Device) -> str | None:
    """Why nothing may be captured at the moment."""
    if where.capture_stops_draws and threading.active_count() > 1:
        return "a capture would break other threads' random draws: warm up before they start"
    return unsteady(where)


def reason_of(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    return f"capture failed ({type(error).__name__}: {first_line(error)})"


def twice(where: Device, make: Callable[..., Result], *arguments: Any) -> Result:
    """A capture can fail by chance, as when the collector destroys some other graph meanwhile.

    Nor can the allocator release what it has cached, to make room, while one lasts.
    """
    try:
        return make(*arguments)
    except RuntimeError as error:
        if is_out_of_memory(error):
            where.release_cached_memory()
    return make(*arguments)
