"""``report``: what was fused, what ran eager, and why."""

from __future__ import annotations

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.nn import Sequential

from portable_fusions import costs
from portable_fusions.regions import finding, reasons, roots
from portable_fusions.regions.forwards import Group, forward_of, groups_in, patched_modules
from portable_fusions.regions.pieces import Regions
from portable_fusions.runtime.ledger import Outcome

SCHEMA_VERSION = 1
_MOST_LEFT = 5
_WAITS = "The GPU waits for Python: try patch(model, graphs=True)."

Work = Counter[tuple[str, str | None]]


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of the counts. Print it, or read ``to_dict()``."""

    _data: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._data)

    def __repr__(self) -> str:
        data = self._data
        lines = [data["verdict"]] if data["verdict"] else []
        if len(data["components"]) > 1:
            lines += [f"  {each['name']}: {each['verdict']}" for each in data["components"]]
        lines += [_WAITS] * data["waits_for_host"]
        lines += ["Largest left to eager:"] * bool(data["left"])
        lines += [f"  {x['share']:>6.1%} {x['what']}: {x['reason']}" for x in data["left"]]
        if owners := ", ".join(data["uncounted"]):
            lines.append(f"Not counted: the code around the blocks, in {owners}")
        lines.append(f"{data['fused']} fused calls, {data['eager']} eager")
        for call in data["calls"]:
            how = f"fused by {call['kernel']}" if call["kernel"] else "eager"
            how = "fused" if call["kernel"] == call["op"] else how
            lines.append(f"  {call['count']:>6} x {call['op']}: {how} ({call['reason']})")
        for block in data["blocks"]:
            lines.append(f"{block['instances']} x {block['block']}: {describe_chains(block)}")
            lines += [f"  {note}" for note in describe_rest(block)]
        spent = ((kind, *data[kind].values()) for kind in costs.KINDS)
        costed = (f"{n} {kind[:-1] if n == 1 else kind} in {s:.1f} s" for kind, n, s in spent)
        lines.append(", ".join(costed))
        return "\n".join(lines)


def describe_chains(block: dict[str, Any]) -> str:
    if block["chains"] is None:
        return "not traced"
    return ", ".join(f"{n} {op}" for op, n in block["chains"].items()) or "nothing to fuse"


def describe_rest(block: dict[str, Any]) -> list[str]:
    largest = ", ".join(block["largest_unfused"])
    return [*block["notes"], *([f"largest chain left unfused: {largest}"] if largest else [])]


def report(model: Any = None) -> Report:
    """What has run inside a model since it was patched or, with no model, in this process."""
    if model is None:
        nothing: dict[str, Any] = {
            "verdict": None,
            "status": None,
            "share": None,
            "code": None,
            "waits_for_host": False,
        }
        lists: dict[str, Any] = {"components": [], "left": [], "uncounted": [], "blocks": []}
        return Report({**_counts([costs.process]), **nothing, **lists})
    components = finding.components_of(model)
    groups = {name: groups_in(each) for name, each in components.items()}
    every = [*dict.fromkeys(group for each in groups.values() for group in each)]
    outcomes = {group: group.summary() for group in every}
    work = {name: _work(each, outcomes) for name, each in groups.items()}
    whole = _work(every, outcomes)
    structures = {name: finding.Structure(each) for name, each in components.items()}
    unpatched = {name: _unpatched(each) for name, each in structures.items()}
    owners = (x for name, each in structures.items() if groups[name] for x in each.owners())
    of_patched = [x for name, each in unpatched.items() if groups[name] for x in each]
    return Report(
        {
            **_counts([part.account for group in every for part in group.with_parts()]),
            **_verdict(every, whole, of_patched),
            "components": [
                {"name": n, **_verdict(groups[n], work[n], unpatched[n])} for n in components
            ],
            "waits_for_host": any(
                isinstance(x, roots.Root) and not x.replays and x.pace.waits_for_host()
                for x in every
            ),
            "left": _left(whole),
            "uncounted": [
                *dict.fromkeys(type(x).__name__ for x in owners if type(x) is not Sequential)
            ],
            "blocks": _blocks(model, outcomes),
        }
    )


def _counts(accounts: list[costs.Account]) -> dict[str, Any]:
    total: Counter[costs.Entry] = sum((Counter(x.calls.copy()) for x in accounts), Counter())
    calls = sorted(total.items(), key=lambda item: (item[0][0], -item[1], item[0][2]))
    return {
        "schema_version": SCHEMA_VERSION,
        "fused": sum(count for (_, kernel, *_), count in calls if kernel),
        "eager": sum(count for (_, kernel, *_), count in calls if not kernel),
        "calls": [
            {"op": op, "kernel": kernel, "reason": reason, "code": reasons.code_of(reason, op)}
            | {"error": error, "count": count}
            for (op, kernel, reason, error), count in calls
        ],
        **{
            kind: {
                "count": sum(each.counts[kind] for each in accounts),
                "seconds": sum(each.seconds.get(kind, 0.0) for each in accounts),
            }
            for kind in costs.KINDS
        },
    }


def _work(groups: list[Group], outcomes: dict[Group, Outcome | None]) -> Work:
    parts = [each for group in groups for each in group.with_parts() if isinstance(each, Regions)]
    traced = [outcome.work for group in groups if (outcome := outcomes[group])]
    return sum([*traced, *(each.left.copy() for each in parts)], Counter())


def _unpatched(structure: finding.Structure) -> list[str]:
    """The classes of the regions that no stand-in counts. One that is inside another is a step."""
    regions = ((each, forward_of(each)) for each in structure.regions())
    return [type(x).__name__ for x, its in regions if its is None or type(its.group) is Group]


def _verdict(groups: list[Group], work: Work, unpatched: list[str]) -> dict[str, Any]:
    parts = [each for group in groups for each in group.with_parts()]
    fused = sum(size for (_, reason), size in work.items() if reason is None)
    kernels = [kernel for each in parts for _, kernel, *_ in [*each.account.calls]]
    is_idle = kernels and not (fused or any(kernels))  # its traces are trusted, and all runs eager
    code = None
    if not groups:
        status, share, verdict = "not_patched", None, "Not patched."
    elif any(map(roots.has_fused, parts)) and not is_idle:
        status, share = "fused", fused / work.total() if work.total() else 1.0
        names = ", ".join(f"{n} x {name}" for name, n in Counter(unpatched).items())
        rest = f", apart from what is not patched: {names}" if names else ""
        verdict = f"Fused {int(100 * share)}% of the fusable work{rest}."
    elif any(each.has_run for each in parts):
        cause = roots.cause_in(parts)
        status, share, code = "nothing_fused", 0.0, reasons.code_of(cause)
        verdict = f"Patched, nothing fused: {reasons.advice_on(cause)}."
    else:
        status, share, verdict = "not_called", None, "Patched, and not called yet."
    return {"verdict": verdict, "status": status, "share": share, "code": code}


def _left(work: Work) -> list[dict[str, Any]]:
    left = [(what, why, size) for (what, why), size in work.most_common() if why and size]
    return [
        {"what": what, "share": size / work.total()}
        | {"reason": reasons.advice_on(why), "code": reasons.code_of(why)}
        for what, why, size in left[:_MOST_LEFT]
    ]


def _blocks(model: Any, outcomes: dict[Group, Outcome | None]) -> list[dict[str, Any]]:
    skipped: dict[Group, list[str | None]] = {}
    for _, forward in patched_modules(model):
        is_code = isinstance(forward.group, Regions) and forward.group in outcomes
        if is_code and (outcomes[forward.group] or not getattr(forward.group, "is_owner", False)):  # type: ignore[index]
            skipped.setdefault(forward.group, []).append(forward.skipped)  # type: ignore[arg-type]
    blocks = [_block(group, outcomes[group], each) for group, each in skipped.items()]
    return sorted(blocks, key=lambda block: block["instances"] == 1)


def _block(group: Group, found: Outcome | None, skipped: list[str | None]) -> dict[str, Any]:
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
