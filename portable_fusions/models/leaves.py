"""Norms, activations, gated MLPs, attention and rotary tables, which are patched one by one."""

from __future__ import annotations

import functools
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from portable_fusions import compat, dispatch, ledger
from portable_fusions.models import attending, slots, tables
from portable_fusions.models.forwards import Forward, Group, hooks_in, needs_gradients
from portable_fusions.models.recognition import Activation, GatedMLP, Norm, Rotary, recognise
from portable_fusions.models.stand_ins import Assumptions
from portable_fusions.rewrite import Outcome
from portable_fusions.spec import HALF_DTYPES, MOST_DECODED_ROWS, PLAIN, Decision, Op

UNRECOGNISED = "no op computes what its code does"
_LINEAR_FORWARD = torch.nn.Linear.forward

Site = Callable[[Op], Callable[..., Any]]


class Leaves(Group):
    """The modules of one class. Those in the same role see like operands, and share a plan."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._sites: dict[tuple[str, Op], Callable[..., Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        twin = super().__deepcopy__(memo)
        twin.outcome = self.outcome
        return twin

    def note(self, unfused: str) -> None:
        if self.outcome:
            self.outcome.unmatched[unfused] += 1

    def site(self, role: str, op: Op) -> Callable[..., Any]:
        if (role, op) not in self._sites:
            self._sites[role, op] = dispatch.call_site(op)
        return self._sites[role, op]


class Leaf:
    """What a module was found to compute, and ``fused(module, ...)``, which computes the same."""

    def __init__(self, module: torch.nn.Module, group: Leaves, role: str) -> None:
        self.assumptions = Assumptions(module)
        found = self.found = recognise(module, self.assumptions)
        self.takes_any_arguments = isinstance(found, Rotary)
        self.fused: Callable[..., Any] | None = None
        site = functools.partial(group.site, role)
        match found:
            case Norm():
                self.fused = _norm(found, site)
            case Activation():
                self.fused = _activation(found, site)
            case GatedMLP():
                self.fused = _gated_mlp(found, site)
            case Rotary():
                self.fused = _attention(found, site, type(module).forward, self.assumptions)
            case tables.Tables():
                self.fused = tables.fused(found, group.note)
        if found and self.fused:
            name = tables.NAME if isinstance(found, tables.Tables) else found.op.name
            group.outcome = Outcome(Counter([name]))
        group.outcome = group.outcome or Outcome()


class LeafForward(Forward):
    __slots__ = ("leaf",)
    leaf: Leaf

    def run(self, module: torch.nn.Module, group: Leaves, args: Any, kwargs: Any) -> Any:
        reason = dispatch.obstacle() or needs_gradients(module, (*args, *kwargs.values()))
        if reason is None:
            leaf = getattr(self, "leaf", None)  # a copy has none yet
            if leaf is None or not leaf.assumptions.hold(module):
                leaf = self.leaf = Leaf(module, group, self.role)
            inlined = leaf.assumptions.inlined
            is_plain = len(args) == 1 and not kwargs and type(args[0]) in PLAIN
            if leaf.fused is None:
                reason = UNRECOGNISED
            elif not (is_plain or leaf.takes_any_arguments):
                reason = "it was not given one plain tensor, by position"
            elif not inlined or (reason := hooks_in(inlined)) is None:
                return leaf.fused(module, *args, **kwargs)
        ledger.record(group.name, Decision(None, str(reason)))
        return type(module).forward(module, *args, **kwargs)


def patch_leaf(module: torch.nn.Module, group: Leaves, role: str) -> bool:
    """Patch the module if an op computes it, and say whether one does."""
    leaf = Leaf(module, group, role)
    if leaf.fused and not (forward := slots.install(module, LeafForward, group, role)).skipped:
        forward.leaf = leaf
    return leaf.fused is not None


def _activation(found: Activation, site: Site) -> Callable[..., Any]:
    activate = site(found.op)

    def forward(module: torch.nn.Module, x: torch.Tensor) -> Any:
        has_halves = not x.is_nested and x.ndim > 0 and x.shape[-1] % 2 == 0
        return activate((x,), ()) if has_halves else type(module).forward(module, x)

    return forward


def _norm(found: Norm, site: Site) -> Callable[..., Any]:
    normalise, name, scalars = site(found.op), found.weight, (found.eps,)

    def forward(module: torch.nn.Module, x: torch.Tensor) -> Any:
        return normalise((x, getattr(module, name)), scalars)

    return forward


def _gated_mlp(found: GatedMLP, site: Site) -> Callable[..., Any]:
    activate, project_and_activate = site(found.op), site(found.linear_op)

    def forward(module: torch.nn.Module, x: torch.Tensor) -> Any:
        projections = [getattr(module, name) for name in found.projections]
        if weights := _is_decoding(x) and plain_weights(projections):
            product = project_and_activate((x, *weights), ())
        else:
            step = -1 if found.calls_up_first else 1  # dropout in an adapter shows the order
            product = activate(tuple([project(x) for project in projections[::step]])[::step], ())
        return getattr(module, found.down)(product)

    return forward


def _is_decoding(x: torch.Tensor) -> bool:
    has_few_rows = not x.is_nested and x.ndim > 0 and x.numel() <= MOST_DECODED_ROWS * x.shape[-1]
    return has_few_rows and x.dtype in HALF_DTYPES and not compat.is_autocasting(x.device.type)


def plain_weights(projections: list[Any]) -> list[torch.Tensor] | None:
    """Their weights, if calling them does nothing but multiply by those."""
    if any(type(each) is not torch.nn.Linear for each in projections) or hooks_in(projections):
        return None
    weights = [each.weight for each in projections if each.bias is None]
    are_plain = len(weights) == len(projections) and all(type(each) in PLAIN for each in weights)
    return weights if are_plain and torch.nn.Linear.forward is _LINEAR_FORWARD else None


def _attention(
    found: Rotary, site: Site, forward: Any, assumptions: Assumptions
) -> Callable[..., Any] | None:
    """The module's own code, over a copy of its globals in which the helper is the op."""
    rotate = site(found.op)

    def rebuilt(function: Any) -> Any:
        namespace, cells = function.__globals__, function.__closure__ or ()
        if inner := getattr(function, "__wrapped__", None):  # a decorator, which is kept
            if not any(cell.cell_contents is inner for cell in cells):
                raise ValueError("the decorator keeps the function somewhere else")
            own = types.CellType(rebuilt(inner))
            cells = tuple(own if cell.cell_contents is inner else cell for cell in cells)
        else:
            assumptions.read_globals(function)
            helper = functools.partial(_rotary_helper, rotate, namespace[found.helper])
            namespace = {**namespace, found.helper: helper, **attending.overheard(namespace)}
        twin = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    try:
        return rebuilt(forward)  # type: ignore[no-any-return]
    except (AttributeError, ValueError):
        return None


def _rotary_helper(
    rotate: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) == 4 and not kwargs:
        return rotate(args, ())
    ledger.record("the rotary helper", Decision(None, "it was not given four tensors, by position"))
    return original(*args, **kwargs)
