"""Locks that cannot hang a forked child."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any


def in_forked_child(reset: Callable[[], Any]) -> None:
    """Have a child call this first. Of its parent's threads, it has only the one that forked."""
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(after_in_child=reset)


def new() -> threading.RLock:
    """A lock for the life of the process. A child finds it free, whoever held it."""
    lock: Any = threading.RLock()
    in_forked_child(lambda: lock._at_fork_reinit())
    return lock  # type: ignore[no-any-return]


def awaited_by_fork(lock: threading.RLock) -> threading.RLock:
    """Make a fork wait for the lock, where a child could not take over its holder's work."""
    if hasattr(os, "register_at_fork"):
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)
    return lock
