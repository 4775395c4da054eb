"""Norms, activations, gated MLPs, attention and rotary tables, which are patched one by one."""

from __future__ import annotations

import functools
import math
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from portable_fusions import compat
from portable_fusions.capture import watching
from portable_fusions.compat import module_state
from portable_fusions.regions import attending, slots, tables
from portable_fusions.regions.forwards import Forward, Group, hooks_in, needs_gradients
from portable_fusions.regions.recognition import Activation, GatedMLP, Norm, Rotary, recognise
from portable_fusions.regions.stand_ins import Assumptions
from portable_fusions.runtime import ledger, obstacles
from portable_fusions.runtime.fused import Fused
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.spec import HALF_DTYPES, MOST_DECODED_ROWS, PLAIN, Decision

UNRECOGNISED = "no op computes what its code does"

Site = Callable[[Fused], Callable[..., Any]]


class Leaves(Group):
    """The modules of one class. Those in the same role see like operands, and share a plan."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._sites: dict[tuple[str, Fused], Callable[..., Any]] = {}
        self._watch = watching.Watch()

    def __deepcopy__(self, memo: dict[int, Any]) -> Group:
        twin = super().__deepcopy__(memo)
        twin.outcome = self.outcome
        return twin

    def shared(self, watch: watching.Watch) -> watching.Watch:
        """An equal one that is in use, if any. It is then in the CPU's cache at each call."""
        if not self._watch.reads_as(watch):
            self._watch = watch
        return self._watch

    def note(self, unfused: str) -> None:
        if self.outcome:
            self.outcome.unmatched[unfused] += 1

    def site(self, role: str, op: Fused) -> Callable[..., Any]:
        if (role, op) not in self._sites:
            self._sites[role, op] = op.at_another_site().__call__
        return self._sites[role, op]


class Leaf:
    """What a module was found to compute, and ``fused(module, ...)``, which computes the same.

    That is so while it ``holds`` for the module.
    """

    __slots__ = ("found", "fused", "holds", "inlined", "takes_any_arguments")

    def __init__(self, module: torch.nn.Module, group: Leaves, role: str) -> None:
        assumptions = Assumptions(module)
        found = self.found = recognise(module, assumptions)
        self.takes_any_arguments = isinstance(found, Rotary)
        self.fused: Callable[..., Any] | None = None
        site = functools.partial(group.site, role)
        match found:
            case Norm():
                self.fused = _norm(found, site)
            case Activation():
                self.fused = _activation(found, site)
            case GatedMLP():
                self.fused = _gated_mlp(found, site, assumptions)
            case Rotary():
                self.fused = _attention(found, site, type(module).forward, assumptions)
            case tables.Tables():
                self.fused = tables.fused(found, group.note)
        assumptions.code = group.shared(assumptions.code)
        self.holds, self.inlined = assumptions.test(), assumptions.inlined
        if found and self.fused:
            name = tables.NAME if isinstance(found, tables.Tables) else found.op.name
            group.outcome = Outcome(Counter([name]))
        group.outcome = group.outcome or Outcome()


class LeafForward(Forward):
    __slots__ = ("leaf",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.leaf: Leaf | None = None  # a copy has none yet

    def run(self, module: torch.nn.Module, group: Leaves, args: Any, kwargs: Any) -> Any:
        reason = obstacles.present()
        if reason is None and torch.is_grad_enabled():
            reason = needs_gradients(module, (*args, *kwargs.values()))
        if reason is None:
            leaf = self.leaf
            if leaf is None or not leaf.holds(module):
                leaf = self.leaf = Leaf(module, group, self.role)
            if leaf.fused is None:
                reason = UNRECOGNISED
            elif not (
                leaf.takes_any_arguments
                or (len(args) == 1 and not kwargs and type(args[0]) in PLAIN)
            ):
                reason = "it was not given one plain tensor, by position"
            elif not leaf.inlined or (reason := hooks_in(leaf.inlined)) is None:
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
    activate = site(found.op.fused)

    def forward(module: torch.nn.Module, x: torch.Tensor) -> Any:
        has_halves = not x.is_nested and x.ndim > 0 and x.shape[-1] % 2 == 0
        return activate((x,), ()) if has_halves else type(module).forward(module, x)

    return forward


def _norm(found: Norm, site: Site) -> Callable[..., Any]:
    normalise, name, scalars = site(found.op.fused), found.weight, (found.eps,)

    def forward(module: torch.nn.Module, x: torch.Tensor) -> Any:
        return normalise((x, module_state.registered(module, name)), scalars)

    return forward


def _gated_mlp(found: GatedMLP, site: Site, assumptions: Assumptions) -> Callable[..., Any]:
    activate, project_and_activate = site(found.op.fused), site(found.linear_op)
    linear, *_ = assumptions.code.members(torch.nn.Linear, "forward")
    only_multiplies = (
        assumptions.is_torchs(linear)
        and assumptions.is_called_plainly(torch.nn.Linear)
        and not [
            each
            for name in ("weight", "bias")
            for each in assumptions.code.members(torch.nn.Linear, name)
        ]
    )

    def forward(module: torch.nn.Module, x: torch.Tensor) -> Any:
        projections = [module_state.registered(module, name) for name in found.projections]
        weights = only_multiplies and plain_weights(projections)
        if weights and _is_decoding(x):
            product = project_and_activate((x, *weights), ())
        elif weights:  # which spares the host the modules' calls
            product = activate(tuple([F.linear(x, weight) for weight in weights]), ())
        else:
            step = -1 if found.calls_up_first else 1  # dropout in an adapter shows the order
            product = activate(tuple([project(x) for project in projections[::step]])[::step], ())
        down = module_state.registered(module, found.down)
        if weights := only_multiplies and plain_weights([down]):
            return F.linear(product, *weights)
        return down(product)

    return forward


def _is_decoding(x: torch.Tensor) -> bool:
    if x.is_nested or x.dtype not in HALF_DTYPES or not (shape := x.shape):
        return False
    is_autocast = compat.may_be_autocasting() and compat.is_autocasting(x.device.type)
    return math.prod(shape) <= MOST_DECODED_ROWS * shape[-1] and not is_autocast


def plain_weights(projections: list[Any]) -> list[Any] | None:
    """Their weights, if they are plain ``nn.Linear`` modules with no bias and no hook."""
    if module_state.has_global_forward_hooks():
        return None
    weights = []
    for each in projections:
        weight = module_state.sole_weight(each) if type(each) is torch.nn.Linear else None
        if type(weight) not in PLAIN:
            return None
        weights.append(weight)
    return weights


def _attention(
    found: Rotary, site: Site, forward: Any, assumptions: Assumptions
) -> Callable[..., Any] | None:
    """The module's own code, over a copy of its globals in which the helper is the op."""
    rotate = site(found.op.fused)

    def rebuilt(function: Any) -> Any:
        namespace, cells = function.__globals__, function.__closure__ or ()
        code, defaults, keywords = (
            assumptions.code.attribute(function, f"__{each}__")
            for each in ("code", "defaults", "kwdefaults")
        )
        if inner := getattr(function, "__wrapped__", None):  # a decorator, which is kept
            if not any(cell.cell_contents is inner for cell in cells):
                raise ValueError("the decorator keeps the function somewhere else")
            own = types.CellType(rebuilt(inner))
            cells = tuple(own if cell.cell_contents is inner else cell for cell in cells)
        else:
            steps, names = (
                {step for step, _ in watching.instructions(code)},
                watching.global_names(code),
            )
            if steps & {"STORE_GLOBAL", "DELETE_GLOBAL"} or {"globals", "eval", "exec"} & {*names}:
                raise ValueError("it would write to the copy")
            for name in names:
                assumptions.code.read(namespace, name)
            helper = functools.partial(_rotary_helper, rotate, namespace[found.helper])
            namespace = {**namespace, found.helper: helper, **attending.overheard(namespace)}
        twin = types.FunctionType(code, namespace, None, defaults, cells)
        twin.__kwdefaults__ = keywords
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
