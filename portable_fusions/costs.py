"""What traces, compiles and checks have cost, for the process and for the running module."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

from portable_fusions.compat import locks

KINDS = "traces", "compiles", "checks"
Entry = tuple[str, str | None, str, float | None]  # what was called, and the decision's fields

log = logging.getLogger("portable_fusions")


class Account:
    def __init__(self) -> None:
        self.calls: defaultdict[Entry, int] = defaultdict(int)  # a Counter takes twice as long
        self.counts: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)


process = Account()
owner: ContextVar[Account | None] = ContextVar("portable_fusions.account", default=None)
counting = locks.new()


@contextlib.contextmanager
def spent(kind: str, what: str) -> Iterator[list[str]]:
    """Count and log the work inside. Its result may be added to the list, for the log."""
    start = time.perf_counter()
    result: list[str] = []
    try:
        yield result
    finally:
        seconds = time.perf_counter() - start
        with counting:
            for account in filter(None, (process, owner.get())):
                account.counts[kind] += 1
                account.seconds[kind] += seconds
        log.info("%s of %s in %.2f s", kind[:-1], ": ".join([what, *result]), seconds)
