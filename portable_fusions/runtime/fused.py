"""A function of tensors that runs by plans: one for each layout of its inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.compat import aten
from portable_fusions.runtime import lengths, obstacles, planning, varying
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.runtime.planning import Request
from portable_fusions.runtime.plans import Plan
from portable_fusions.spec import PLAIN, Tensors, Unsupported

# A forgotten plan costs a millisecond or two to make again, and never a compile or a check.
_MOST_SHAPES, _MOST_PLANS_PER_SHAPE = 512, 16
_MOST_LATEST = 16
_MOST_NUMBERS = 12  # of `others`, each with a plan of its own for one layout
_MOST_ODD_WIDTHS = 4  # of the reductions in traced code, where a width may be a length
_MOST_NEWCOMERS = 32  # shapes that each came once
_FLEETING = "its shapes change from call to call: one gets a plan when it comes again"
_MOST_LAYERS = 64  # calls after which a shape has come again, even if weights move
_LONGEST_PAUSE = 256  # calls between two attempts that give no verdict

_address = torch.Tensor.data_ptr
_grad_mode, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype
_inference_mode = torch.is_inference_mode_enabled


@dataclass(slots=True)
class _Kept:
    """A plan, and the calls that it is for. One that is not final serves ``calls_left`` more.

    Or it serves until its awaited input is at that ``address`` again. Layers share a plan, so
    only a layer's own weight shows that a shape has come a second time.
    """

    context: Hashable
    numbers: Hashable
    fits: Callable[..., bool]
    offsets: list[int]
    plan: Plan
    outcome: Outcome
    pause: int = 0
    calls_left: int = 0
    address: int | None = None


class _Newcomers:
    """Planning takes longer than eager, so shapes that never come again must not get plans."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._passed_over: set[Hashable] = set()

    def is_one_too_many(self, shape: Hashable, *, is_planned: bool) -> bool:
        self._in_a_row = max(0, self._in_a_row - 2) if is_planned else self._in_a_row + 1
        if is_planned or self._in_a_row <= _MOST_NEWCOMERS or shape in self._passed_over:
            return False
        if len(self._passed_over) >= _MOST_SHAPES:
            self._passed_over.clear()
        self._in_a_row = _MOST_NEWCOMERS
        self._passed_over.add(shape)
        return True


class Fused:
    """``function(*tensors, *others)`` may only call torch's ops, and must not branch on data.

    It returns a tensor, or a tuple of tensors and numbers. ``others`` are numbers or sizes. See
    :class:`Request` for the rest. The caller of this looks for ``obstacles.present()``.
    """

    def __init__(
        self,
        name: str | None,
        function: Callable[..., Any],
        calls: Iterable[str] = (),
        note: str = "",
    ) -> None:
        self.name, self.function, self.calls, self._note = name, function, frozenset(calls), note
        self.outcome = Outcome()  # of the latest plan
        self.__name__ = self.__qualname__ = name or "fused"
        self._kept: dict[Hashable, tuple[_Kept, ...]] = {}
        self._latest: tuple[Any, ...] = ()  # plans for aligned tensors, which layers take in turn
        self._odd_widths: set[int] = set()
        self._newcomers = _Newcomers()
        self._streak: tuple[Hashable, int] = None, 0  # of calls whose numbers got no plan

    def context(self) -> Hashable:
        """What a plan depends on beside the arguments. Their guard covers autocast."""
        return obstacles.era, _grad_mode(), _inference_mode(), _default_dtype()

    def __call__(self, tensors: Tensors, others: tuple[Any, ...] = ()) -> Any:
        now = self.context()
        for context, its_others, signed, fits, run, outcome in self._latest:
            has_numbers = others == its_others and (not signed or repr(others) == signed)
            if has_numbers and context == now and fits(*tensors):
                addresses = [*map(_address, tensors)]
                if math.gcd(16, *addresses) == 16:
                    self.outcome = outcome
                    return run(tensors, addresses)
        plan = self.plan(tensors, others)
        return plan.run(tensors, [] if plan.is_eager else [*map(_address, tensors)])

    def at_another_site(self) -> Fused:
        """One that shares these plans, and keeps its own latest ones."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def request(self, tensors: Tensors, others: tuple[Any, ...]) -> Request:
        given = self.name, self.function, self.calls, tensors, others
        return Request(*given, self._takes_width, self._note)

    def _takes_width(self, width: int) -> bool:
        if width % 64 and not self.name and len(self._odd_widths) < _MOST_ODD_WIDTHS:
            self._odd_widths.add(width)
        return bool(self.name) or width % 64 == 0 or width in self._odd_widths

    def plan(self, tensors: Tensors, others: tuple[Any, ...] = ()) -> Plan:
        """The first call that needs a kernel verifies it."""
        context, numbers = self.context(), others and repr(others)
        shape = tuple([t.shape for t in tensors if type(t) in PLAIN and not t.is_nested])
        alike = {
            kept.numbers: kept
            for kept in self._kept.get(shape, ())
            if kept.context == context
            and kept.fits(*tensors)
            and kept.offsets == [_address(each) & 15 for each in tensors]
        }
        if not alike and (reason := obstacles.in_arguments(tensors)):
            return self._eager(tensors, others, reason)
        if not self.name and self._newcomers.is_one_too_many(shape, is_planned=bool(alike)):
            return self._eager(tensors, others, _FLEETING, is_fallback=False)
        if numbers not in alike and len(alike) > 1:
            if float in map(type, others) and varying.are_ordinary(others):
                marks = varying.marked(others)
                plan = self._plan_for(shape, alike, tensors, marks, varies=True)
                if not plan.is_eager:
                    return plan._replace(run=functools.partial(plan.run, others=others))
            if len(alike) >= _MOST_NUMBERS and not self._has_settled(numbers):
                return self._eager(tensors, others, planning.CHANGING)
        plan = self._plan_for(shape, alike, tensors, others, varies=False)
        if plan.is_final and (kept := alike.get(numbers)) and not any(kept.offsets):
            # A site's numbers keep their types, but 0.0 == -0.0.
            signed = any(type(each) is not int and each == 0 for each in others) and numbers
            latest = context, others, signed, kept.fits, plan.run, kept.outcome
            self._latest = latest, *self._latest[: _MOST_LATEST - 1]
        return plan

    def _has_settled(self, numbers: Hashable) -> bool:
        latest, count = self._streak
        self._streak = numbers, count + 1 if latest == numbers else 0
        return self._streak[1] >= _LONGEST_PAUSE

    def _eager(
        self, tensors: Tensors, others: tuple[Any, ...], reason: str, *, is_fallback: bool = True
    ) -> Plan:
        self.outcome = Outcome(unmatched=Counter([reason]))
        return self.request(tensors, others).eager(reason, is_fallback=is_fallback)

    def _plan_for(
        self,
        shape: Hashable,
        alike: dict[Hashable, _Kept],
        tensors: Tensors,
        others: tuple[Any, ...],
        *,
        varies: bool,
    ) -> Plan:
        """One of those that are kept for tensors like these, or a new one."""
        numbers = others and repr(others)
        known = alike.get(numbers)
        if known and known.address and known.address == _address(tensors[known.plan.awaited or 0]):
            known.calls_left = 0
        if known and (known.plan.is_final or known.calls_left > 0):
            known.calls_left -= 1
            self.outcome = known.outcome
            return known.plan
        request = dataclasses.replace(
            self.request(tensors, others), varies=varies, is_repeat=bool(known)
        )
        plan = self.new_plan(request)
        if request.where.is_capturing():  # where eager could not be asked
            return plan
        offsets = [_address(each) & 15 for each in tensors]
        kept = _Kept(
            self.context(), numbers, compat.likeness(*tensors), offsets, plan, self.outcome
        )
        if plan.awaited is not None:
            kept.address, kept.calls_left = _address(tensors[plan.awaited]), _MOST_LAYERS
        elif known:  # a failed attempt is slow, so it must not happen on every call
            kept.pause = kept.calls_left = min(2 * known.pause + 1, _LONGEST_PAUSE)
        if len(self._kept) >= _MOST_SHAPES:
            self._kept.clear()
        earlier = [each for each in self._kept.get(shape, ()) if each is not known]
        self._kept[shape] = kept, *earlier[: _MOST_PLANS_PER_SHAPE - 1]
        return plan

    def new_plan(self, request: Request) -> Plan:
        plan, self.outcome = planning.plan(request)
        return plan._replace(recipe=None)

    def expect(self, tensors: Tensors, others: tuple[Any, ...]) -> None:
        """Start compiling what a call like this one would need. The tensors' data is not used."""
        request = self.request(tensors, others)
        with contextlib.suppress(Unsupported):
            self.outcome = planning.outcome_of(request.stages(request.program()))


class OfLengths(Fused):
    """For a function whose sizes, strides and offsets are polynomials of those of its arguments."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._lengths = lengths.Lengths()

    def new_plan(self, request: Request) -> Plan:
        if compat.may_be_autocasting() or any(x.is_neg() or x.is_conj() for x in request.tensors):
            return super().new_plan(request)
        kind, sizes = lengths.split(request.tensors, request.others)
        kind = kind, self.context(), request.varies
        if recipe := self._lengths.find(kind, sizes):
            plan, self.outcome = planning.follow(request, recipe)
            return plan
        plan, self.outcome = planning.plan(request)
        if plan.recipe and plan.is_final and not request.where.is_capturing():
            self._lengths.add(kind, sizes, plan.recipe)
        return plan._replace(recipe=None)


class AroundProducts(Fused):
    """For a function with attention or a convolution in it."""

    def context(self) -> Hashable:
        return super().context(), *aten.backend_settings()
