"""The module that was given to ``patch``. Its calls tell whether anything in it is fused."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import torch

from portable_fusions import backends, compat, device
from portable_fusions.capture.tracing import given_to
from portable_fusions.regions.forwards import Group, groups_in
from portable_fusions.regions.pieces import RegionForward, Regions
from portable_fusions.regions.waiting import Pace, replaying_device
from portable_fusions.runtime import ledger, modes
from portable_fusions.spec import FallbackError

NOTHING_TO_FUSE = "it has no two ops in a row that the compiler knows"


class Root(Regions):
    """An owner's own code stays Python. One that ``is_settled`` has fused, or ``is_inner``."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.is_owner = self.is_inner = self.is_settled = self.has_warned = False
        self.pace = Pace()
        self.members: list[Group] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = super().__deepcopy__(memo)
        twin.is_owner, twin.is_inner, twin.is_settled = self.is_owner, self.is_inner, self.is_inner
        return twin


class RootForward(RegionForward):
    __slots__ = ()

    def run(self, module: torch.nn.Module, group: Any, args: Any, kwargs: Any) -> Any:
        if group.pace.is_due() and (where := _replaying_device(group, given_to(args, kwargs))):
            result = group.pace.timed(where, lambda: self.compute(module, group, args, kwargs))
        else:
            result = self.compute(module, group, args, kwargs)
        if not group.is_settled and not compat.interception() and not ledger.is_suspended():
            _judge(module, group, given_to(args, kwargs))
        return result

    def compute(self, module: torch.nn.Module, group: Any, args: Any, kwargs: Any) -> Any:
        if group.is_owner:
            return type(module).forward(module, *args, **kwargs)
        return super().run(module, group, args, kwargs)

    def hear_of_gradients(self, module: torch.nn.Module, part: torch.nn.Module) -> None:
        """A method such as ``decode`` goes round the ``forward`` that would have judged."""
        root = self.group
        if (
            isinstance(root, Root)
            and not (root.has_run or root.is_settled or root.has_warned)
            and part in module.modules()
        ):
            _judge(module, root, [])


def _replaying_device(group: Root, given: list[Any]) -> device.Device | None:
    """The device on which graphs could be replayed, if none are yet."""
    return None if group.replays or compat.interception() else replaying_device(given)


def has_fused(group: Group) -> bool:
    """Or has a trusted trace, by which its next call will."""
    return group.has_fused or any(kernel for _, kernel, *_ in [*group.account.calls])


def cause_in(groups: list[Group]) -> str:
    """Why they have fused nothing."""
    reasons: Counter[str] = Counter()
    for group in groups:
        for (_, _, reason, _), count in [*group.account.calls.items()]:
            reasons[reason] += count
    known = (each for group in groups for each in [*getattr(group, "breaks", {}).values()])
    hooks = (found.reason for each in known for found in [*each.values()] if found.module)
    return max(reasons, key=reasons.__getitem__, default=next(hooks, NOTHING_TO_FUSE))


def _judge(module: torch.nn.Module, root: Root, given: list[Any]) -> None:
    root.members = root.members or groups_in(module)
    groups = [each for group in root.members for each in group.with_parts()]
    root.is_settled = any(map(has_fused, groups))
    mode = modes.current()
    if root.is_settled or (root.has_warned and not mode.strict):
        return
    message = f"{root.name} is patched, but nothing was fused: {cause_in(groups)}"
    if mode.strict:
        raise FallbackError(message)
    devices = device.of_tensors([*given, next(module.parameters(), None)])
    if mode.name != "off" and not all(map(backends.refusal, devices)):
        root.has_warned = True
        warnings.warn(f"portable_fusions: {message}", RuntimeWarning, stacklevel=6)
