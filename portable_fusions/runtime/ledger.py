"""Counts of what ran: for the process, and for the patched module that is running."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from portable_fusions.compat import locks
from portable_fusions.runtime import modes
from portable_fusions.spec import Decision, FallbackError

Entry = tuple[str, str | None, str, float | None]  # what was called, and the decision's fields
Ledger = defaultdict[Entry, int]  # a Counter takes twice as long

process: Ledger = defaultdict(int)
owner: ContextVar[Ledger | None] = ContextVar("portable_fusions.ledger", default=None)
_counting = locks.new()
_is_suspended = ContextVar("portable_fusions.ledger.suspended", default=False)


@dataclass
class Outcome:
    """What became of a module's code.

    ``chains`` counts its kernels, ``unmatched`` what looked fit for one but was left, with why, and
    ``largest_unfused`` names the calls of the largest chain that eager still runs.
    """

    chains: Counter[str] = field(default_factory=Counter)
    unmatched: Counter[str] = field(default_factory=Counter)
    largest_unfused: list[str] = field(default_factory=list)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a call that runs eager in order to check a trace. Nothing in it is a fallback."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def record(name: str, decision: Decision, *, is_fallback: bool = True) -> None:
    """Count a call that is about to run, or stop it if it falls back and the mode is strict."""
    if decision.kernel is None and _is_suspended.get():
        return
    if decision.kernel is None and is_fallback and modes.current().strict:
        raise FallbackError(f"{name} would run eager: {decision.reason}")
    count(entry(name, decision))


def entry(name: str, decision: Decision) -> Entry:
    return name, decision.kernel, decision.reason, decision.error


def count(*keys: Entry) -> None:
    ledger = owner.get()
    with _counting:
        for key in keys:
            process[key] += 1
            if ledger is not None:
                ledger[key] += 1
