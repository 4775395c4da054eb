"""Makes the plan for a new layout: record, group, verify, and choose again after a rejection."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from portable_fusions import backends, device, layout
from portable_fusions.compiler import grouping, lowering
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.grouping import Group, Job, Left
from portable_fusions.compiler.program import Program
from portable_fusions.device import Device
from portable_fusions.kernels import threads
from portable_fusions.runtime import ledger, plans, recording, varying
from portable_fusions.runtime.ledger import Outcome
from portable_fusions.runtime.lengths import Recipe
from portable_fusions.runtime.plans import Plan, Script
from portable_fusions.runtime.rewriting import Rewriter
from portable_fusions.spec import Decision, Tensors, Unsupported, first_line
from portable_fusions.verify import gate, generated, search, stock
from portable_fusions.verify.gate import Deferred

Made = TypeVar("Made")

CHANGING = "its numbers change from call to call"
_OVERLAPS = "a tensor that it writes overlaps another"


@dataclass(frozen=True)
class Request:
    """A call to plan. Without a ``name``, each kernel is counted under its own.

    ``calls`` are the names of the torch functions in it. ``takes_width`` says whether a reduction
    of that width may be compiled, and ``note`` goes before the reason. If it ``varies``,
    its floats are marks, and the plan must serve any. ``is_repeat`` if it has had a plan before.
    """

    name: str | None
    function: Callable[..., Any]
    calls: frozenset[str]
    tensors: Tensors
    others: tuple[Any, ...]
    takes_width: Callable[[int], bool] = lambda width: True
    note: str = ""
    varies: bool = False
    is_repeat: bool = False

    @functools.cached_property
    def where(self) -> Device:
        handles = [tensor.device for tensor in self.tensors]
        return device.of(next((each for each in handles if each.type != "cpu"), handles[0]))

    @functools.cached_property
    def deferred(self) -> list[Unsupported]:
        """The searches for an order that could not be made yet."""
        return []

    @property
    def title(self) -> str:
        return self.name or f"a chain of {', '.join(sorted(self.calls))}"

    def eager(self, reason: str, *, is_final: bool = True, is_fallback: bool = True) -> Plan:
        title, function, own = self.title, self.function, self.others
        decision = Decision(None, reason)

        def run(tensors: Tensors, addresses: list[int], others: Any = None) -> Any:
            ledger.record(title, decision, is_fallback=is_fallback)
            return function(*tensors, *(others or own))

        return Plan(decision, run, is_final, is_eager=True)

    def refused(self, refusal: Unsupported) -> Plan:
        return self.eager(str(refusal), is_final=not isinstance(refusal, Deferred))

    def check(self) -> None:
        """Raises :class:`Unsupported` for what no kernel can take."""
        backends.for_device(self.where)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors):
            raise Unsupported("gradients are needed: call it under torch.no_grad()")
        if any(tensor.is_neg() or tensor.is_conj() for tensor in self.tensors):
            raise Unsupported("a tensor is a lazily negated or conjugated view")
        if reason := stock.eager().foreign_override(self.calls):
            raise Unsupported(reason)

    def program(self, rewriter: Rewriter | None = None) -> Program:
        """Without a rewriter, it is the likeliest one, and nothing is checked."""
        self.check()
        program = eagerly(
            recording.record, self.function, self.tensors, self.others, self.where.handle
        )
        is_frozen = any(self.tensors[each].is_inference() for each in program.written_inputs)
        if is_frozen and not torch.is_inference_mode_enabled():
            raise Unsupported("it writes to an inference tensor, outside inference mode")
        return self._compiling((rewriter or Rewriter(self.where, guesses=True)).rewritten, program)

    def _compiling(self, work: Callable[[Program, Choices], Made], program: Program) -> Made:
        where, eager = self.where, stock.eager()

        def objection(name: str, width: int | None) -> str | None:
            if width is None:
                return eager.override_of(
                    [name, name.removeprefix("native_").removeprefix("_fused_")]
                )
            return None if self.takes_width(width) else "its rows keep changing their width"

        def find(*sought: Any) -> Any:
            try:
                return search.order(where, *sought)
            except Deferred as refusal:
                self.deferred.append(Deferred(str(refusal)))
                raise

        rejection = functools.partial(generated.rejection, where)
        choices = Choices(backends.for_device(where), rejection, objection, find)
        try:
            return work(program, choices)
        except Exception as error:  # a fault of this library's must not stop the user's program
            reason = f"the compiler failed ({type(error).__name__}: {first_line(error)})"
            warnings.warn(f"portable_fusions: {reason}. Results are unaffected.", RuntimeWarning, 2)
            raise Unsupported(reason) from None

    def stages(self, program: Program) -> list[Group | Left]:
        """As the verdicts now stand. Their kernels start to compile."""
        stages = self._compiling(grouping.stages_of, program)
        for job in jobs_of(stages) if not self.where.is_capturing() else ():
            generated.start_compiling(self.where, job)
        return stages


def eagerly(work: Callable[..., Any], *arguments: Any) -> Any:
    """For the user's function. If it fails here, it must be left to fail by itself, as it would."""
    try:
        return work(*arguments)
    except Unsupported:
        raise
    except Exception as error:
        if device.is_out_of_memory(error):
            raise Deferred("too little free memory to verify the kernel") from None
        raise Deferred(f"eager raises {type(error).__name__} ({first_line(error)})") from None


def jobs_of(stages: Sequence[Group | Left]) -> list[Job]:
    return [job for stage in stages if isinstance(stage, Group) for job in stage.jobs]


def outcome_of(stages: Sequence[Group | Left]) -> Outcome:
    names = Counter(job.name for job in jobs_of(stages) for _ in job.kernels or [job])
    return Outcome(names, Counter(x.reason for x in stages if isinstance(x, Left) and x.reason))


def plan(request: Request) -> tuple[Plan, Outcome]:
    try:
        return _Planner(request).plan()
    except Unsupported as refusal:
        return request.refused(refusal), Outcome(unmatched=Counter([str(refusal)]))
    finally:
        threads.finish()


def follow(request: Request, recipe: Recipe) -> tuple[Plan, Outcome]:
    """Its kernels are verified already."""
    program, groups, (decision, outcome) = recipe
    launches = tuple(job.launch for job in jobs_of(groups))
    return Plan(decision, _run(request, program, groups, decision), True, launches), outcome


class _Planner:
    def __init__(self, request: Request) -> None:
        self._request, self._where = request, request.where
        self._rewriter = Rewriter(request.where, is_repeat=request.is_repeat)
        self._program = request.program(self._rewriter)
        self._refusals: list[Unsupported] = []  # of whole groups, which strict mode minds
        self._compared = 0

    def plan(self) -> tuple[Plan, Outcome]:
        plan, outcome = self._plan()
        rewriter, inputs = self._rewriter, self._program.inputs
        awaited = rewriter.awaited and min(rewriter.awaited, inputs - 1)
        is_final = plan.is_final and rewriter.is_settled
        return plan._replace(is_final=is_final, awaited=awaited if plan.is_final else None), outcome

    def _plan(self) -> tuple[Plan, Outcome]:
        request, stages = self._request, None
        while stages is None:
            self._refusals, self._compared = [*self._rewriter.deferred], self._rewriter.compared
            try:
                stages = [self._admitted(stage) for stage in request.stages(self._program)]
            except generated.Respell:
                continue
        self._refusals += request.deferred
        jobs, outcome = jobs_of(stages), outcome_of(stages)
        reasons = "; ".join(filter(None, [request.note, *outcome.unmatched]))
        is_final = not any(isinstance(each, Deferred) for each in self._refusals)
        if not jobs and (reasons or request.name):
            is_fallback = bool(request.name or self._refusals)
            reasons = reasons or "it computes nothing"
            return request.eager(reasons, is_final=is_final, is_fallback=is_fallback), outcome
        if request.varies:
            again = dataclasses.replace(
                request, others=varying.marked(request.others, -7.577215664)
            )
            its = jobs_of(again.stages(program := again.program(self._rewriter)))
            is_alike = program.results == self._program.results and not outcome.unmatched
            if not (is_alike and varying.holds(jobs, request.others, its, again.others)):
                raise Unsupported(CHANGING)
        if jobs:
            self._compared += self._check_live(stages)
        decision = _decision(jobs, reasons)
        launches = tuple(job.launch for job in jobs)
        run = _run(request, self._program, stages, decision, self._refusals)
        plan = Plan(decision, run, is_final, launches, self._compared)
        groups = [each for each in stages if isinstance(each, Group)]
        is_plain = all(job.kernels and not job.kernels[0].body.is_tiled for job in jobs)
        if is_plain and len(groups) == len(stages) and not request.varies:
            plan = plan._replace(recipe=Recipe(self._program, groups, (decision, outcome)))
        return plan, outcome

    def _admitted(self, stage: Group | Left) -> Group | Left:
        try:
            for job in jobs_of([stage]):
                gate.require_launchable(self._where, job.launch)
                self._compared += generated.admit(self._where, job)
        except Unsupported as refusal:
            if self._program.steps[stage.steps.start].op is None:  # eager has no such op
                raise
            self._refusals.append(refusal.with_traceback(None))
            return Left(stage.steps, str(refusal))
        return stage

    def _check_live(self, stages: list[Group | Left]) -> int:
        """The whole plan against the function itself, the first time that its kernels serve it.

        So during a capture, the meta device is believed only where eager has chosen like strides.
        """
        jobs, steps = jobs_of(stages), self._program.steps
        made = ((step.op, *(_axes(ref.strides) for ref in step.made if ref)) for step in steps)
        question: Hashable = tuple(made), *(job.launch.binary for job in jobs)
        # Memory that nothing writes need not be equal.
        has_blanks = any(step.name in lowering.BLANKS for step in steps)
        examine = functools.partial(self._compare, stages)
        return gate.admit(self._where, question, _name_of(jobs), examine, has_rival=has_blanks)

    def _compare(self, stages: list[Group | Left]) -> int:
        request, program = self._request, self._program

        def outputs(run: Callable[[Tensors], Any]) -> list[torch.Tensor]:
            copies = {each: _copy(request.tensors[each]) for each in program.written_inputs}
            returned = run(
                tuple(copies.get(i, (each,))[0] for i, each in enumerate(request.tensors))
            )
            results = returned if program.returns_tuple else (returned,)
            return [*filter(torch.is_tensor, results), *(memory for _, memory in copies.values())]

        def eager(given: Tensors) -> Any:
            return request.function(*given, *request.others)

        # Noise may stand for a tensor here, and a mark for a float.
        if any(step.name in lowering.GATHERS for step in program.steps):
            with recording.BoundsCheck():
                eagerly(outputs, eager)
        script = Script(self._where, program.inputs)
        plans.write(script, program, stages, plans.spoiling)
        run = script.function()
        expected = eagerly(outputs, eager)
        ours = gate.attempt(
            lambda: outputs(lambda given: run(given, [t.data_ptr() for t in given]))
        )
        if [each.stride() for each in ours] != [each.stride() for each in expected]:
            raise gate.KernelFault("would return other strides than eager")
        return gate.compare(zip(ours, expected, strict=True), "live outputs")


def _run(
    request: Request,
    program: Program,
    stages: Sequence[Group | Left],
    decision: Decision,
    refusals: Sequence[Unsupported] = (),
) -> plans.Run:
    script = Script(request.where, program.inputs, request.others if request.varies else None)
    for written in program.written_inputs:
        others = [each for each in range(program.inputs) if each != written]
        spans = [layout.extent(t.shape, t.stride()) * t.element_size() for t in request.tensors]
        tests = (
            f"{-spans[each]} < a{each} - a{written} < {spans[written]} and "
            f"{script.name(layout.overlap)}(t{written}, t{each})"
            for each in others
        )
        eager = script.name(request.eager(_OVERLAPS).run)
        script.say(f"if {' or '.join(tests) or False}:")
        script.say(f"    return {eager}(tensors, addresses, others)")
    if stages:
        script.on_its_device()
    if jobs := jobs_of(stages):
        for refusal in refusals:
            fallback = functools.partial(ledger.record, request.title, Decision(None, str(refusal)))
            script.say(f"{script.name(fallback)}()")
        names = [job.name for job in jobs]
        entries = [ledger.entry(each, Decision(each, decision.reason)) for each in names]
        entries = [ledger.entry(request.name, decision)] if request.name else entries
        script.say(f"{script.name(ledger.count)}({', '.join(map(script.name, entries))})")
    plans.write(script, program, stages)
    return script.function()


def _axes(strides: Sequence[int]) -> tuple[int, ...]:
    """In memory's order."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _copy(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With the same strides and alignment, and then all the memory that it spans."""
    copy, span = layout.empty_as(tensor), (layout.extent(tensor.shape, tensor.stride()),)
    return copy, copy.as_strided(span, (1,)).copy_(tensor.as_strided(span, (1,)))


def _name_of(jobs: list[Job]) -> str:
    return ", ".join(dict.fromkeys(job.name for job in jobs))


def _decision(jobs: list[Job], reasons: str) -> Decision:
    if not jobs:
        return Decision(None, "it computes nothing")
    name, source = _name_of(jobs), "\n\n".join(dict.fromkeys(job.launch.source for job in jobs))
    return Decision(name, f"{reasons}: using {name}" if reasons else gate.VERIFIED, source=source)
