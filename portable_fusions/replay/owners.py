"""Stands in for the ``forward`` of a module whose loop calls blocks, so that they may be joined."""

from __future__ import annotations

from typing import Any

import torch

from portable_fusions.capture.tracing import given_to
from portable_fusions.regions.forwards import needs_gradients
from portable_fusions.regions.roots import Root, RootForward
from portable_fusions.replay.joints import Joint
from portable_fusions.runtime import modes
from portable_fusions.runtime.ledger import Outcome


class Owner(Root):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.joint: Joint | None = None

    def summary(self) -> Outcome | None:
        found = [each.outcome() for each in self.joint.compiled()] if self.joint else []
        whole = Outcome.joined(found)
        return Outcome(whole.chains, whole.unmatched) if found else None


class OwnerForward(RootForward):
    __slots__ = ()

    def compute(self, module: torch.nn.Module, group: Any, args: Any, kwargs: Any) -> Any:
        # Strict mode would raise for a step of the loop's own that is refused a kernel.
        is_open = group.is_owner and group.replays and not modes.current().strict
        if not is_open or needs_gradients(module, given_to(args, kwargs)):
            return super().compute(module, group, args, kwargs)
        joint, function = group.joint, type(module).forward
        if joint is None or joint.function is not function:
            joint = group.joint = Joint(group, function)
        return joint(module, *args, **kwargs)
