"""Counts of what ran: for the process, and for the patched module that is running."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar

from portable_fusions import locks, modes
from portable_fusions.spec import Decision, FallbackError

Entry = tuple[str, str | None, str, float | None]  # what was called, and the decision's fields
Ledger = Counter[Entry]

process: Ledger = Counter()
owner: ContextVar[Ledger | None] = ContextVar("portable_fusions.ledger", default=None)
_counting = locks.new()


def record(name: str, decision: Decision) -> None:
    """Count a call that is about to run, or stop it if it is eager and the mode is strict."""
    if decision.kernel is None and modes.current().strict:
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
