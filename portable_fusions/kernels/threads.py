"""The threads that shorten a first call. Triton's compilers release the interpreter's lock."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable

_threads: dict[Hashable, threading.Thread] = {}
_lock = threading.Lock()
_users_switch_interval: list[float] = []  # while ours holds


def start(key: Hashable, work: Callable[[], None]) -> threading.Thread:
    """The key's thread. Until :func:`finish`, no second one is started for it."""
    with _lock:
        if key not in _threads:
            _threads[key] = threading.Thread(target=work, name="portable_fusions")
            _threads[key].start()
        return _threads[key]


def join(key: Hashable) -> None:
    with _lock:
        thread = _threads.get(key)
    if thread is not None:
        thread.join()


def switch_every(seconds: float) -> None:
    """Take the interpreter's switch interval over until :func:`finish`, unless it already is."""
    with _lock:
        if not _users_switch_interval:
            _users_switch_interval.append(sys.getswitchinterval())
            sys.setswitchinterval(seconds)


def change_interval(seconds: float) -> None:
    """This leaves the user's own alone."""
    with _lock:
        if _users_switch_interval:
            sys.setswitchinterval(seconds)


def finish() -> None:
    """Wait for every thread, and put the switch interval back."""
    if not (_threads or _users_switch_interval):
        return
    try:
        while running := _running():  # one may start another
            running[0].join()
    except KeyboardInterrupt:
        with _lock:
            _restore_switch_interval()
        raise
    with _lock:
        if not any(thread.is_alive() for thread in _threads.values()):
            _threads.clear()
            _restore_switch_interval()


def _running() -> list[threading.Thread]:
    with _lock:
        return [thread for thread in _threads.values() if thread.is_alive()]


def _restore_switch_interval() -> None:
    if _users_switch_interval:
        sys.setswitchinterval(_users_switch_interval.pop())
