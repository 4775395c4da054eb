"""A module's code runs by a trace. Where none can be made, it is split, and its pieces do."""

from __future__ import annotations

import copy
import gc
import inspect
import os
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from portable_fusions import costs
from portable_fusions.capture import splitting
from portable_fusions.capture.tracing import TraceError, Tracer, fall_back
from portable_fusions.compat import module_state, namespaces
from portable_fusions.compat.frames import READS_A_NAME, Cursor, Place
from portable_fusions.regions import finding, paying, renaming, slots
from portable_fusions.regions.forwards import (
    Forward,
    Group,
    all_patched,
    forward_of,
    hook_of,
    needs_gradients,
)
from portable_fusions.runtime import ledger, obstacles
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.spec import Unsupported

_MOST_FUNCTIONS = 64  # that one kind of module enters, since a closure may be new at each call
_NOT_PYTHON = type, types.BuiltinFunctionType, types.MethodType
DOUBTFUL = "an op fails on its arguments", "it raises"


class Break(NamedTuple):
    """Why a step stays Python. If a ``module`` is the cause, it lasts while that has its hook."""

    reason: str
    module: Callable[[], Module | None] | None

    def lasts(self) -> bool:
        module = self.module and self.module()
        return self.module is None or (module is not None and bool(objection(module)))


def objection(module: Module) -> str | None:
    """Why a trace may not go into it."""
    if isinstance(vars(module).get("forward"), EagerForward):
        return f"its {type(module).__name__} is unpatched"
    hook = hook_of(module)
    return hook and f"its {type(module).__name__} has {hook}"


class Regions(Group):
    """One model's modules of one design, which share their traces.

    ``breaks`` has the steps of each function that they reach. Their ``parts`` share it.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.varying: frozenset[tuple[type, str]] = frozenset()
        self.replays: Any = None  # with graphs
        self.breaks: dict[types.CodeType, dict[Place, Break]] = {}
        self.left: Counter[tuple[str, str | None]] = Counter()  # bytes, in calls that fell back
        self.inside = finding.Inside(self.instances)
        self._regions: dict[Any, Region] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = super().__deepcopy__(memo)
        twin.varying, twin.replays = self.varying, copy.deepcopy(self.replays, memo)
        return twin

    def region(self, function: Any) -> Region:
        known = self._regions.get(function)
        return known or self._regions.setdefault(function, Region(self, function))

    def summary(self) -> Outcome | None:
        regions = [*self._regions.values()]
        if regions and regions[0].is_split():
            found = [*(x for each in regions for x in each.outcomes())]
            found += filter(None, [each.summary() for each in [*self.parts.values()]])
        else:
            found = [x for each in regions[:1] for x in each.outcomes()]
        return Outcome.joined(found) if found else None

    def enter(self, callee: Any) -> Any:
        """What a step calls in the callee's place."""
        kind = type(callee)
        if kind is types.FunctionType:
            return self._regions.get(callee) or self._entered(callee)
        if isinstance(callee, Module):
            if forward_of(callee) is None:
                self.adopt(callee)
            return callee
        if kind is types.MethodType and isinstance(callee.__self__, Module):
            return types.MethodType(self.enter(callee.__func__), callee.__self__)
        if isinstance(callee, _NOT_PYTHON):
            return callee
        # Any other object's methods mostly keep its state, as a cache's do.
        method = next((vars(k)["__call__"] for k in kind.__mro__ if "__call__" in vars(k)), None)
        if type(method) is types.FunctionType and (entered := self.enter(method)) is not method:
            return types.MethodType(entered, callee)
        return callee

    def _entered(self, function: types.FunctionType) -> Any:
        home = namespaces.home_of(function)
        is_library = home in ("torch", "portable_fusions") or namespaces.is_standard(home)
        # A function that is made for one call would keep that call's tensors alive here.
        held = gc.get_referents(*function.__closure__ or ())
        is_passing = "<locals>" in function.__qualname__ or any(map(torch.is_tensor, held))
        is_full = len(self._regions) >= _MOST_FUNCTIONS
        return function if is_library or is_passing or is_full else self.region(function)

    def adopt(self, module: Module) -> None:
        """Patch a module inside one of these, or what it holds if it has no code."""
        if not self.inside.has(module):
            return
        if finding.has_code(module):
            part = self.part(finding.design_of(module), Regions, type(module).__name__)
            part.varying, part.breaks, part.inside = self.varying, self.breaks, self.inside
            part.replays = self.replays
            if slots.install(module, RegionForward, part).skipped:
                self.adopt_children(module)
        elif not isinstance(module, torch.jit.ScriptModule):
            self.adopt_children(module)

    def adopt_children(self, module: Module) -> None:
        for child in module_state.children(module).values():
            if child is not None and forward_of(child) is None:
                self.adopt(child)

    def fall_back(self, reason: str, function: Any, args: Any, kwargs: Any) -> Any:
        if not ledger.is_suspended():
            self.left[self.name, reason] += _bytes(args, kwargs)
        return fall_back(self.name, reason, function, args, kwargs)


def _bytes(args: Any, kwargs: Any) -> int:
    """What code that is not traced counts for: one pass over its largest tensor, in 16 bits."""
    return 2 * paying.elements(args, kwargs) or 1


class _Split(NamedTuple):
    """``whose`` is the original's code and defaults, and ``hooks`` the breaks that may end."""

    function: Callable[..., Any]
    whose: tuple[Any, ...]
    breaks: dict[Place, Break]
    hooks: list[Break]
    pieces: list[Region]


class Region:
    """One function: a ``forward``, a piece, or one that a step calls."""

    def __init__(self, group: Regions, function: Any, *, is_piece: bool = False) -> None:
        self._group, self._function, self._is_piece = group, function, is_piece
        self._tracer = Tracer(group.name)
        self._splits: tuple[_Split, ...] = ()
        self._breaks = {} if is_piece else group.breaks
        self._failure: str | None = None  # why it can be neither traced nor split
        self._payoff = paying.Payoff(function)
        self._steps: dict[Place, tuple[str, int]] = {}  # those that were first met here
        self._split_runs = 0
        self._twins: renaming.Twins | None = None
        self._may_rename = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        if self._splits and (split := self._present_split()):
            self._split_runs += 1
            return split.function(*args, **kwargs)
        if self._payoff.idle and self._payoff.is_idle(args, kwargs):
            return function(*args, **kwargs)
        start = time.perf_counter()
        if reason := obstacles.present():
            return self._group.fall_back(reason, function, args, kwargs)
        twins = self._twins
        given, names = twins.among(args) if twins else (args, None)
        trace = self._tracer.find(function, given, kwargs)
        if trace and trace.is_trusted and (given is args or twins.has_checked(trace, names)):  # type: ignore[union-attr]
            if trace.compiled.replays is not self._group.replays:  # type: ignore[union-attr]
                trace.compiled.replay_by(self._group.replays, self._group.name)  # type: ignore[union-attr]
            if trace.race:
                return self._payoff.raced(trace, start, given, args, kwargs)
            return trace.run(function, given, kwargs)
        if not twins and self._may_rename and not trace and renaming.has_names(args):
            self._twins = renaming.Twins(objection)
            return self(*args, **kwargs)
        if given is not args:
            return self._run_renamed(trace, names, args, given, kwargs)
        return self._run_untrusted(trace, args, kwargs)

    def _run_renamed(self, trace: Any, names: Any, args: Any, twins: Any, kwargs: Any) -> Any:
        """Where that fails, the modules themselves are traced, and show where to split."""
        cursor, reason = Cursor(objection, self._group.varying, is_renamed=True), None
        try:
            if not (trace or self._failure or self._lasting_breaks()):
                trace = self._tracer.find_or_trace(self._function, twins, kwargs, cursor=cursor)
        except TraceError as error:
            reason = str(error)
        except Unsupported as refusal:
            return self._group.fall_back(str(refusal), self._function, args, kwargs)
        if trace and not trace.fault:
            result = self._checked(trace, args, kwargs, twins)
            if trace.is_trusted and self._twins:
                self._twins.note_check(trace, names)
            return result
        if trace or reason == READS_A_NAME:
            self._twins, self._may_rename = None, False
        own = self._tracer.find(self._function, args, kwargs)
        result = self._run_untrusted(own, args, kwargs)
        if reason and not self._lasting_breaks():  # only the twins fail
            self._twins, self._may_rename = None, False
        return result

    def _present_split(self) -> _Split | None:
        for split in self._splits:
            is_same = splitting.is_made_from(split.whose, self._function)
            if is_same and (not split.hooks or all(map(Break.lasts, split.hooks))):
                return split
        return None

    def _run_untrusted(self, trace: Any, args: Any, kwargs: Any) -> Any:
        call, group = (self._function, args, kwargs), self._group
        if trace is None:
            if self._split():  # its caller's trace has ended inside it
                return self(*args, **kwargs)
            if self._failure:
                return self._run_in_parts(self._failure, args, kwargs)
            if not self._payoff.may_pay(args, kwargs):
                return self._function(*args, **kwargs)
            cursor = Cursor(objection, group.varying)
            try:
                trace = self._tracer.find_or_trace(*call, cursor=cursor)
            except TraceError as error:
                reason = str(error)
            except Unsupported as refusal:
                reason, cursor = str(refusal), None  # type: ignore[assignment]
            if trace is None:
                return self._run_untraced(reason, cursor, args, kwargs)
        return self._checked(trace, args, kwargs)

    def _checked(self, trace: Any, args: Any, kwargs: Any, twins: Any = None) -> Any:
        if trace.fault:
            return self._run_in_parts(trace.fault, args, kwargs)
        if not self._payoff.pays(trace, args, kwargs, is_replayed=bool(self._group.replays)):
            return self._function(*args, **kwargs)
        result = self._tracer.check(trace, self._function, args, kwargs, twins)
        self._group.has_fused |= trace.is_trusted
        return result

    def _run_untraced(self, reason: str, cursor: Cursor | None, args: Any, kwargs: Any) -> Any:
        if cursor is None:
            return self._group.fall_back(reason, self._function, args, kwargs)
        if reason.startswith(DOUBTFUL):  # it is no step unless eager can take these arguments
            result = self._function(*args, **kwargs)
            self._note(reason, cursor, _bytes(args, kwargs))
            return result
        self._note(reason, cursor, _bytes(args, kwargs))
        return self(*args, **kwargs)

    def _note(self, reason: str, cursor: Cursor, size: int) -> None:
        places = cursor.places()
        found = Break(reason, cursor.culprit and weakref.ref(cursor.culprit))
        for place in places:
            is_own = place is places[-1] and self._is_piece
            (self._breaks if is_own else self._group.breaks).setdefault(place.code, {})[place] = (
                found
            )
        if self._split():
            what = f"line {places[0].line} of {os.path.basename(places[0].code.co_filename)}"
            passes_on = places[0].code.co_flags & inspect.CO_VARARGS  # as a decorator does
            self._steps[places[0]] = what, 0 if passes_on else size
            costs.log.info("%s is split at %s: %s", self._group.name, what, reason)
        else:
            self._failure = reason

    def _lasting_breaks(self) -> dict[Place, Break]:
        known = self._breaks.get(getattr(self._function, "__code__", None), {})  # type: ignore[arg-type]
        return {place: each for place, each in [*known.items()] if each.lasts()}

    def _split(self) -> bool:
        function, pieces = self._function, []
        breaks = self._lasting_breaks()

        def piece(function: Any) -> Region:
            pieces.append(Region(self._group, function, is_piece=True))
            return pieces[-1]

        made = breaks and splitting.split(function, [*breaks], piece, self._group.enter)
        if made:
            whose = splitting.whose(function)
            hooks = [each for each in breaks.values() if each.module]
            self._splits = _Split(made, whose, breaks, hooks, pieces), *self._splits[:3]
        return bool(made)

    def _run_in_parts(self, reason: str, args: Any, kwargs: Any) -> Any:
        for each in args:
            if isinstance(each, Module):
                self._group.adopt_children(each)
        return self._group.fall_back(reason, self._function, args, kwargs)

    def is_split(self) -> bool:
        has_fault = any(each.fault for each in self._tracer.traces[:1])
        return bool(self._failure or has_fault or (self._splits and self._present_split()))

    def outcomes(self) -> Iterator[Outcome]:
        """The kernels of the trace that ran last, and the work of all."""
        split = self._present_split() if self._splits else None
        compiled = [
            each.compiled for each in self._tracer.traces if each.compiled and not each.fault
        ]
        for each in compiled:
            outcome = each.outcome()
            yield outcome if each is compiled[0] and not split else Outcome(work=outcome.work)
        if split is None:
            return
        for place, (what, size) in [*self._steps.items()]:
            found = self._group.breaks.get(place.code, {}).get(place) or split.breaks.get(place)
            if found and found.lasts():
                step = Outcome(unmatched=Counter([f"{what}: {found.reason}"]))
                step.work[what, found.reason] = size * max(1, self._split_runs)
                yield step
        for piece in split.pieces:
            yield from piece.outcomes()


class RegionForward(Forward):
    __slots__ = ()

    def run(self, module: Module, group: Regions, args: Any, kwargs: Any) -> Any:
        function, values = type(module).forward, (*args, *kwargs.values())
        if reason := obstacles.present():
            return group.fall_back(reason, function, (module, *args), kwargs)
        if reason := needs_gradients(module, values):
            is_first = not group.left
            result = group.fall_back(reason, function, (module, *args), kwargs)
            for other, forward in all_patched() if is_first and group.left else ():
                if isinstance(forward, RegionForward):
                    forward.hear_of_gradients(other, module)
            return result
        return group.region(function)(module, *args, **kwargs)

    def hear_of_gradients(self, module: Module, part: Module) -> None:
        """That part, of this or of any other module, has run eager for their sake."""


class EagerForward(Forward):
    """For a module that is unpatched inside a region, whose trace would otherwise take it in."""

    __slots__ = ()

    def run(self, module: Module, group: Group, args: Any, kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)
