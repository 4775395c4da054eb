"""One plan for all values of a function's floats, such as a sampler's step size.

It is made with marks in their place, and is kept only if other marks give the same kernels with
just those arguments changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from portable_fusions.compiler.grouping import Job
from portable_fusions.compiler.kernel import Binding, Kernel
from portable_fusions.compiler.nodes import Use

Others = tuple[Any, ...]

_LARGEST = 65504.0  # that every dtype holds


def marked(others: Others, first: float = 0.3183098861837907) -> Others:
    """With a float that no program has in place of each float."""
    return tuple(first + i / 2**20 if type(x) is float else x for i, x in enumerate(others))


def are_ordinary(others: Others) -> bool:
    """Eager has other code for a factor of one, and errors for what a dtype cannot hold."""
    return all(0 < abs(x) <= _LARGEST and x != 1 for x in others if type(x) is float)


class _Given(Binding):
    def __init__(self, kernel: Kernel, marks: Mapping[float, int], others: Others) -> None:
        super().__init__(kernel.body.rows)
        self._marks, self._others = marks, others

    def changes(self, use: Use) -> Mapping[str, Any]:
        marks, floats = self._marks, (x for x in use.options.items() if type(x[1]) is float)
        return {name: self._others[marks[mark]] for name, mark in floats if mark in marks}


def numbers_of(job: Job, others: Others) -> Callable[[Others], Sequence[float]]:
    """For a job planned with these marked values: its launch's numbers, given real ones."""
    marks = {x: i for i, x in enumerate(others) if type(x) is float}
    parameters = [(k, p) for k in job.kernels for p in k.parameters if p.kind != "tensor"]
    first = len(job.launch.numbers) - len(parameters)
    floats = [(i, k, p.value) for i, (k, p) in enumerate(parameters, first) if p.kind == "float32"]
    return functools.partial(_numbers, job.launch.numbers, floats, marks)


def _numbers(
    planned: Sequence[float], floats: list[Any], marks: Mapping[float, int], others: Others
) -> list[float]:
    numbers = list(planned)
    for position, kernel, value in floats:
        numbers[position] = value(_Given(kernel, marks, others))
    return numbers


def holds(jobs: list[Job], others: Others, again: list[Job], its_others: Others) -> bool:
    """Whether the jobs, given the second marks, are those that were planned with them."""
    return len(jobs) == len(again) and all(
        (a.launch.binary, a.launch.programs, a.launch.pointers)
        == (b.launch.binary, b.launch.programs, b.launch.pointers)
        and tuple(numbers_of(a, others)(its_others)) == b.launch.numbers
        for a, b in zip(jobs, again, strict=True)
    )
