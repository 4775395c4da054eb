"""``report``: what was fused, what ran eager, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from portable_fusions.regions import tables
from portable_fusions.regions.forwards import Group, patched_modules
from portable_fusions.runtime import ledger
from portable_fusions.runtime.ledger import Outcome

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Report:
    """A snapshot of the counts. Print it, or read ``to_dict()``."""

    _calls: Counter[ledger.Entry]
    _blocks: tuple[dict[str, Any], ...] = ()

    def to_dict(self) -> dict[str, Any]:
        calls = sorted(self._calls.items(), key=lambda item: (item[0][0], -item[1], item[0][2]))
        return {
            "schema_version": SCHEMA_VERSION,
            "fused": sum(count for (_, kernel, *_), count in calls if kernel),
            "eager": sum(count for (_, kernel, *_), count in calls if not kernel),
            "calls": [
                {"op": op, "kernel": kernel, "reason": reason, "error": error, "count": count}
                for (op, kernel, reason, error), count in calls
            ],
            "blocks": list(self._blocks),
        }

    def __str__(self) -> str:
        data = self.to_dict()
        lines = [f"{data['fused']} fused calls, {data['eager']} eager"]
        for call in data["calls"]:
            how = f"fused by {call['kernel']}" if call["kernel"] else "eager"
            lines.append(f"  {call['count']:>6} x {call['op']}: {how} ({call['reason']})")
        for block in data["blocks"]:
            lines.append(f"{block['instances']} x {block['block']}: {describe_chains(block)}")
            lines += [f"  {note}" for note in describe_rest(block)]
        return "\n".join(lines)


def describe_chains(block: dict[str, Any]) -> str:
    if block["chains"] is None:
        return "not traced"
    return ", ".join(f"{n} {op}" for op, n in block["chains"].items()) or "no chain matched"


def describe_rest(block: dict[str, Any]) -> list[str]:
    largest = ", ".join(block["largest_unfused"])
    return [*block["notes"], *([f"largest chain left unfused: {largest}"] if largest else [])]


def report(model: Any = None) -> Report:
    """The calls made inside a model since it was patched or, with no model, in this process."""
    if model is None:
        return Report(Counter(ledger.process.copy()))
    skipped: dict[Group, list[str | None]] = {}
    for _, forward in patched_modules(model):
        if forward.group is not None:
            skipped.setdefault(forward.group, []).append(forward.skipped)
    groups = {each for group in skipped for each in group.with_parts()}
    calls: Counter[ledger.Entry] = sum(
        (Counter(group.ledger.copy()) for group in groups), Counter()
    )
    blocks = [_block(group, reasons) for group, reasons in skipped.items()]
    blocks.sort(key=lambda block: tables.NAME in (block["chains"] or ()))  # the tables come last
    return Report(calls, tuple(blocks))


def _block(group: Group, skipped: list[str | None]) -> dict[str, Any]:
    found = group.summary()
    outcome = found or Outcome()
    notes = [f"{count} left unfused, {what}" for what, count in outcome.unmatched.items()]
    notes += [f"{count} not patched: {why}" for why, count in Counter(skipped).items() if why]
    return {
        "block": group.name,
        "instances": len(skipped),
        "chains": found and dict(outcome.chains),
        "largest_unfused": outcome.largest_unfused,
        "notes": notes,
    }
