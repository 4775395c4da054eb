"""The threads that shorten a first call. Triton's compilers release the interpreter's lock."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable

from portable_fusions import costs
from portable_fusions.compat import locks

_threads: dict[Hashable, threading.Thread] = {}
_lock = locks.new()


def start(key: Hashable, work: Callable[[], None]) -> threading.Thread:
    """The key's thread. Until :func:`finish`, no second one is started for it."""
    with _lock:
        if key not in _threads:
            run = contextvars.copy_context().run
            _threads[key] = threading.Thread(target=run, args=[work], name="portable_fusions")
            _threads[key].start()
        return _threads[key]


def join(key: Hashable) -> None:
    with _lock:
        thread = _threads.get(key)
    if thread is not None:
        thread.join()


def finish(*, at_once: bool = False) -> None:
    """Wait for every thread, so that nothing runs on beside the user's code.

    Inside a patched module that is left to its end, so that the next trace overlaps a compile.
    """
    if not _threads or (costs.owner.get() and not at_once):
        return
    while running := _running():  # one may start another
        running[0].join()
    with _lock:
        if not _running():
            _threads.clear()


def _running() -> list[threading.Thread]:
    with _lock:
        return [thread for thread in _threads.values() if thread.is_alive()]
