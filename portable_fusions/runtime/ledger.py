"""Counts of what ran: for the process, and for the patched module that is running."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from portable_fusions import costs
from portable_fusions.costs import Entry as Entry
from portable_fusions.runtime import modes
from portable_fusions.spec import Decision, FallbackError

_is_suspended = ContextVar("portable_fusions.ledger.suspended", default=False)


@dataclass
class Outcome:
    """What became of a module's code.

    ``chains`` counts its kernels, ``unmatched`` what looked fit for one but was left, with why, and
    ``largest_unfused`` names the calls of the largest chain that eager still runs. ``work``
    has the bytes that eager would write, by what writes them and by why that is not fused, or None.
    """

    chains: Counter[str] = field(default_factory=Counter)
    unmatched: Counter[str] = field(default_factory=Counter)
    largest_unfused: list[str] = field(default_factory=list)
    work: Counter[tuple[str, str | None]] = field(default_factory=Counter)

    @classmethod
    def joined(cls, parts: list[Outcome]) -> Outcome:
        whole = cls(largest_unfused=max((x.largest_unfused for x in parts), key=len, default=[]))
        for each in parts:
            whole.chains += each.chains
            whole.unmatched += each.unmatched
            whole.work += each.work
        return whole


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a call that runs eager in order to check a trace. Nothing in it is a fallback."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


is_suspended = _is_suspended.get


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
    owner, process = costs.owner.get(), costs.process.calls
    with costs.counting:
        for key in keys:
            process[key] += 1
            if owner is not None:
                owner.calls[key] += 1
