"""Makes the plan for a new length from those of a shorter and a longer one, with no compiling.

Sizes, strides and offsets must be polynomials of the length, as a trace can tell. If three plans
have the same kernels and lie on one line, then so does each plan between them, as long as each
choice of the compiler is a threshold or an alignment that is kept. Whether two parts of a buffer
meet is neither, so a program in which that matters is always compiled.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from portable_fusions.compiler import moves, reductions
from portable_fusions.compiler.arranging import Access
from portable_fusions.compiler.grouping import Group, Job
from portable_fusions.compiler.kernel import Binding, Kernel
from portable_fusions.compiler.nodes import Use
from portable_fusions.compiler.program import Program, Ref, Result
from portable_fusions.layout import WIDEST_ACCESS
from portable_fusions.spec import Tensors

_MOST_LOOSE, _MOST_LINES = 6, 24

Take = Callable[[int], int]  # is given each number of a plan in turn, and returns its successor


class Recipe(NamedTuple):
    """All of a plan that has only generated kernels. ``rest`` is for whoever made it."""

    program: Program
    groups: Sequence[Group]
    rest: Any


class _Moved(Binding):
    """A kernel's own memory, with other numbers. ``aligned`` takes those of its accesses."""

    def __init__(self, kernel: Kernel, take: Take, aligned: Take) -> None:
        super().__init__(tuple(map(take, kernel.body.rows)))
        self._accesses = {
            each: Access(
                aligned(each.offset),
                tuple(map(aligned, each.rows)),
                tuple((aligned(size), aligned(stride)) for size, stride in each.columns),
                each.paired,
            )
            for each in kernel.accesses
        }
        self._rows = {use: {"rows": take(use.rows)} for use in kernel.uses if use.order}

    def place(self, buffer: int, access: Access, *, is_store: bool) -> tuple[Hashable, Access]:
        return buffer, self._accesses[access]

    def changes(self, use: Use) -> Mapping[str, Any]:
        return self._rows.get(use, {})


def _has_parts_that_may_meet(program: Program) -> bool:
    """Whether it picks a part of something that was put together from parts."""

    def is_part(ref: Ref) -> bool:
        spanned = (size for size, stride in zip(ref.shape, ref.strides, strict=True) if stride)
        whole = program.buffers[ref.buffer].whole
        return ref.offset != whole.offset or math.prod(spanned) != whole.count

    written = {ref for step in program.steps for ref in step.written if is_part(ref)}
    pieced = {ref.buffer for ref in written}
    for step in program.steps:
        if (
            "pad" in step.name
            or step.name in moves.BY_NAME
            or any(x.buffer in pieced for x in step.operands)
        ):
            pieced.add(step.result.buffer)
    parts = {
        x for step in program.steps for x in step.operands if x.buffer in pieced and is_part(x)
    }
    return len(parts) > 1 or bool(parts - written)


def _used(recipe: Recipe) -> list[int]:
    """The buffers whose shapes a plan needs: those that it allocates or returns."""
    returned = (each.ref.buffer for each in recipe.program.results if type(each) is Result)
    return sorted({*returned, *(each for group in recipe.groups for each in group.allocated)})


def _remade(recipe: Recipe, take: Take, aligned: Take) -> Recipe:
    def ref(old: Ref) -> Ref:
        shape, strides = (tuple(map(take, each)) for each in (old.shape, old.strides))
        return Ref(old.buffer, shape, strides, take(old.offset), old.dtype)

    def result(old: Any) -> Any:
        if isinstance(old, Result):
            return Result(ref(old.ref), old.is_whole)
        if type(old) is torch.Size:
            return torch.Size(map(take, old))
        return take(old) if type(old) is int else old

    def job(old: Job) -> Job:
        first, *twin = (each.launch(_Moved(each, take, aligned)) for each in old.kernels)
        return old._replace(launch=old.kernels[0].twins(first, *twin) if twin else first)

    program = recipe.program
    buffers = [*program.buffers]
    for number in _used(recipe):
        buffers[number] = buffers[number]._replace(whole=ref(buffers[number].whole))
    made: dict[int, Any] = {}  # a tensor that is returned twice is one object
    results = tuple(
        made.setdefault(id(old), new) if type(old) is Result else new
        for old in program.results
        for new in [result(old)]
    )
    groups = [each._replace(jobs=tuple(map(job, each.jobs))) for each in recipe.groups]
    return Recipe(replace(program, buffers=tuple(buffers), results=results), groups, recipe.rest)


def _essence(recipe: Recipe) -> Any:
    """Equal for recipes that run alike, and whose sums have one order for all rows between."""
    jobs = [job for group in recipe.groups for job in group.jobs]
    orders = [use.order for job in jobs for kernel in job.kernels for use in kernel.uses]
    steps = [
        (step.op, len(step.written), [x for x in step.arguments.values() if isinstance(x, int)])
        for step in recipe.program.steps
    ]
    groups = [group[:2] for group in recipe.groups]
    return (
        [recipe.program.buffers[each] for each in _used(recipe)],
        repr(recipe.program.results),
        steps,
        groups,
        orders,
        [x.launch for x in jobs],
    )


class _Point(NamedTuple):
    """``numbers`` are the sizes of a call's arguments, and then the numbers of its recipe.

    Those at the ``aligned`` places decide how wide a kernel's accesses are.
    """

    numbers: list[int]
    aligned: frozenset[int]
    recipe: Recipe


class _Line:
    """Through two points. It serves from ``low`` to ``high``, in the first size that varies."""

    def __init__(self, first: _Point, second: _Point) -> None:
        pairs = enumerate(zip(first.numbers, second.numbers, strict=True))
        self._first, self._changes = first, [(i, b - a) for i, (a, b) in pairs if a != b]
        self._axis, self._span = self._changes[0]
        self.low, self.high = sorted(each.numbers[self._axis] for each in (first, second))

    def _numbers(self, sizes: Sequence[int]) -> list[int] | None:
        """Of the point with these sizes, if it has one that is aligned as the first."""
        numbers, aligned = [*self._first.numbers], self._first.aligned
        distance = sizes[self._axis] - numbers[self._axis]
        for place, change in self._changes:
            step, rest = divmod(change * distance, self._span)
            if rest or (step % WIDEST_ACCESS and place in aligned):
                return None
            numbers[place] += step
        return numbers if numbers[: len(sizes)] == [*sizes] else None

    def _recipe(self, numbers: list[int]) -> Recipe:
        take = functools.partial(next, iter(numbers))
        return _remade(self._first.recipe, take, take)

    def between(self, sizes: Sequence[int]) -> Recipe | None:
        numbers = self._numbers(sizes) if self.low <= sizes[self._axis] <= self.high else None
        return self._recipe(numbers[len(sizes) :]) if numbers else None

    def takes(self, point: _Point, sizes: int) -> bool:
        """Whether it foretells that point, which has so many sizes. It then reaches as far."""
        if self._axis >= sizes or self._numbers(point.numbers[:sizes]) != point.numbers:
            return False
        if _essence(self._recipe(point.numbers[sizes:])) != _essence(point.recipe):
            return False
        at = point.numbers[self._axis]
        self.low, self.high = min(self.low, at), max(self.high, at)
        return True


class Lengths:
    """One function's recipes. ``kind`` stands for all that a plan depends on beside sizes."""

    def __init__(self) -> None:
        self._lines: list[tuple[Hashable, _Line]] = []
        self._loose: list[tuple[Hashable, _Point]] = []

    def find(self, kind: Hashable, sizes: tuple[int, ...]) -> Recipe | None:
        found = (line.between(sizes) for its, line in self._lines if its == kind)
        return next(filter(None, found), None)

    def add(self, kind: Hashable, sizes: tuple[int, ...], recipe: Recipe) -> None:
        if _has_parts_that_may_meet(recipe.program):
            return
        numbers, aligned, count = [*sizes], set[int](), len(sizes)

        def note(number: int, *, is_aligned: bool = False) -> int:
            aligned.update([len(numbers)] * is_aligned)
            numbers.append(number)
            return number

        _remade(recipe, note, functools.partial(note, is_aligned=True))
        for step in (x for x in recipe.program.steps if x.name in reductions.BY_NAME):
            for number in (n for ref in step.operands for n in (ref.offset, *ref.strides)):
                note(number, is_aligned=True)  # eager's order follows memory that no kernel has
        point = _Point(numbers, frozenset(aligned), recipe)
        if any(line.takes(point, count) for its, line in self._lines if its == kind):
            return
        alike = (x for its, x in self._loose if its == kind and len(x.numbers) == len(numbers))
        others = {(*x.numbers[:count],): x for x in alike}
        others.pop(sizes, None)
        for first, second in itertools.combinations(others.values(), 2):
            line = _Line(first, second)
            if line.takes(point, count) and line.takes(second, count):
                self._lines = [(kind, line), *self._lines[: _MOST_LINES - 1]]
                return
        self._loose = [(kind, point), *self._loose[: _MOST_LOOSE - 1]]


def split(tensors: Tensors, others: tuple[Any, ...]) -> tuple[Hashable, tuple[int, ...]]:
    """A call's arguments, as their kind and their sizes."""
    kinds: list[Any] = [
        (type(t), t.dtype, t.device, t.ndim, t.requires_grad, t.is_inference(), t.data_ptr() & 15)
        for t in tensors
    ]
    sizes = [n for t in tensors for n in (*t.shape, *t.stride())]
    for each in others:
        own = [each] if type(each) is int else [*each] if type(each) is torch.Size else []
        kinds.append((type(each), len(own) or repr(each)))
        sizes += own
    return tuple(kinds), tuple(sizes)
