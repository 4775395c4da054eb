"""Cuts a program into groups of steps that kernels compute, and steps that stay eager's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from portable_fusions.compiler import arranging, group_norms, inlining, lowering
from portable_fusions.compiler.arranging import Body
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.flat import FlatWriter
from portable_fusions.compiler.inlining import Split
from portable_fusions.compiler.kernel import Kernel
from portable_fusions.compiler.lowering import Write
from portable_fusions.compiler.program import Program, Ref
from portable_fusions.compiler.rowwise import RowWriter
from portable_fusions.compiler.tiled import TileWriter
from portable_fusions.compiler.writing import Alignment
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.spec import Launch, Unsupported

MOST_STEPS = 64  # in one group, which keeps the time to compile linear
_SPARE_LAUNCHES = 3  # beyond one for each step


class Job(NamedTuple):
    """One launch: of one generated kernel, or of two with the same text, or of GroupNorm's."""

    name: str
    kernels: tuple[Kernel, ...]
    launch: Launch


class Group(NamedTuple):
    """``jobs`` compute these steps, once the ``allocated`` buffers exist. They run in turn."""

    steps: range
    allocated: tuple[int, ...]
    jobs: tuple[Job, ...]


class Left(NamedTuple):
    """Steps that eager runs. A product needs no ``reason``."""

    steps: range
    reason: str


def stages_of(program: Program, choices: Choices) -> list[Group | Left]:
    lowered: list[list[Write] | str] = []
    for index in range(len(program.steps)):
        try:
            lowered.append(lowering.writes_of(program, index, choices))
        except Unsupported as refusal:
            lowered.append(str(refusal))
    stages: list[Group | Left] = []
    start = 0
    while start < len(lowered):
        stages.append(_stage_from(start, program, lowered, choices.registry.tuning))
        start = stages[-1].steps.stop
    return stages


def _stage_from(
    start: int, program: Program, lowered: Sequence[list[Write] | str], tuning: Tuning
) -> Group | Left:
    """The longest group that starts there, or else that one step."""
    if (step := program.steps[start]).name == group_norms.STATISTICS:
        launches = zip(group_norms.KERNELS, group_norms.launches_of(step, tuning), strict=True)
        jobs = tuple(Job(name, (), launch) for name, launch in launches)
        return Group(range(start, start + 1), tuple(x.buffer for x in step.made if x), jobs)
    run: list[list[Write]] = []
    reason = ""
    for each in lowered[start : start + MOST_STEPS]:
        if isinstance(each, str):
            reason = each
            break
        run.append(each)
    while run:
        try:
            writes = [write for each in run for write in each]
            return _group(program, range(start, start + len(run)), writes, tuning)
        except (Split, Unsupported, RecursionError) as refusal:
            after, reason = getattr(refusal, "after", None), str(refusal)
            count = len(run) // 2 if after is None else max(1, after + 1 - start)
            del run[min(count, len(run) - 1) :]
    name = program.steps[start].name.strip("_")
    reason = "" if lowering.PRODUCTS.search(name) else f"{name}: {reason}"
    return Left(range(start, start + 1), reason)


def _group(program: Program, steps: range, writes: list[Write], tuning: Tuning) -> Group:
    made = [ref for index in steps for ref in program.steps[index].made if isinstance(ref, Ref)]
    new = {ref.buffer for ref in made}
    touched = new | {write.target.buffer for write in writes}
    kept = {buffer for buffer in touched if program.last_uses.get(buffer, -1) >= steps.stop}
    bodies = arranging.bodies_of(inlining.pieces_of(writes, kept, new), program, new)
    jobs = tuple(_jobs([kernel_of(body, tuning, program.alignment) for body in bodies]))
    if len(jobs) > len(steps) + _SPARE_LAUNCHES:
        raise Unsupported("eager needs fewer launches")
    return Group(steps, tuple(sorted(new & kept)), jobs)


def kernel_of(body: Body, tuning: Tuning, alignment: Alignment) -> Kernel:
    template = TileWriter if body.is_tiled else RowWriter if body.reduces else FlatWriter
    return template(body, tuning, alignment).write()


def _jobs(kernels: list[Kernel]) -> Iterator[Job]:
    waiting: dict[object, Job] = {}
    for kernel in kernels:
        launch = kernel.launch()
        if first := waiting.pop(launch.binary, None):
            yield Job(kernel.name, (*first.kernels, kernel), kernel.twins(first.launch, launch))
        else:
            waiting[launch.binary] = Job(kernel.name, (kernel,), launch)
    yield from waiting.values()
