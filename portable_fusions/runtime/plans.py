"""A plan: allocations and direct launches, for one layout of a function's inputs.

It is written out as a Python function, since on small calls the host's time decides.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from portable_fusions import compat, layout
from portable_fusions.compat import aten
from portable_fusions.compiler.grouping import Group, Job, Left
from portable_fusions.compiler.program import Program, Ref, Result, Step, refs_in
from portable_fusions.device import Device
from portable_fusions.runtime import varying
from portable_fusions.spec import Decision, Launch
from portable_fusions.verify import gate, generated

Run = Callable[..., Any]  # given the inputs, their addresses and, if they may vary, the others
Allocator = Callable[[Ref, torch.device], Callable[[], torch.Tensor]]


class Plan(NamedTuple):
    """It is not final while a verdict is open. ``compared`` values have verified its kernels."""

    decision: Decision
    run: Run
    is_final: bool = True
    launches: tuple[Launch, ...] = ()
    compared: int = 0
    is_eager: bool = False  # and so needs no addresses
    awaited: int | None = None  # an input: once that comes again, there may be a better plan
    recipe: Any = None  # from which those for other lengths can be made


def _plain(whole: Ref, where: torch.device) -> Callable[[], torch.Tensor]:
    return compat.allocator(whole.shape, whole.strides, whole.dtype, where)


def spoiling(whole: Ref, where: torch.device) -> Callable[[], torch.Tensor]:
    """For a check: the allocator may hand back memory that holds the right answer."""

    def allocate() -> torch.Tensor:
        tensor = _plain(whole, where)()
        tensor.fill_(91)
        return tensor

    return allocate


def view(root: torch.Tensor, ref: Ref) -> torch.Tensor:
    """Of the tensor that the buffer came with."""
    if root.dtype == ref.dtype:
        return root.as_strided(ref.shape, ref.strides, root.storage_offset() + ref.offset)
    if root.is_complex():
        return view(torch.view_as_real(root), ref)
    real = ref.part(0)
    pairs = Ref(ref.buffer, (*real.shape, 2), (*real.strides, 1), real.offset, real.dtype)
    return torch.view_as_complex(view(root, pairs))


class Script:
    """A plan's function in the making. ``t3`` is buffer 3's tensor, and ``a3`` its address."""

    def __init__(self, where: Device, inputs: int, marked: tuple[Any, ...] | None = None) -> None:
        self.inputs, self._marked = inputs, marked  # see `varying`
        self._where, self._names = where, {"address": torch.Tensor.data_ptr}
        numbers = range(inputs)
        self._lines = [
            f"[{', '.join(f't{each}' for each in numbers)}] = tensors",
            f"[{', '.join(f'a{each}' for each in numbers)}] = addresses",
        ]
        self._addressed, self._has_stream = set(numbers), False

    def name(self, value: Any) -> str:
        name = f"given_{len(self._names)}"
        self._names[name] = value
        return name

    def say(self, line: str) -> None:
        self._lines.append(line)

    def on_its_device(self) -> None:
        where = self._where

        def entered(run: Run, *given: Any) -> Any:
            with where.entered():
                return run(*given)

        self.say(f"if not {self.name(where.is_current)}():")
        self.say(f"    return {self.name(entered)}(run, tensors, addresses, others)")

    def allocate(self, whole: Ref, allocator: Allocator = _plain) -> None:
        self.say(f"t{whole.buffer} = {self.name(allocator(whole, self._where.handle))}()")

    def launch(self, launch: Launch, job: Job | None = None) -> None:
        if not self._has_stream:
            self.say(f"stream = {self.name(self._where.raw_stream)}()")
            self._has_stream = True
        pointers = [
            self._address(each.buffer) + f" + {each.offset}" * (each.offset > 0)
            for each in launch.pointers
        ]
        call, handles, fixed = map(self.name, gate.binary(self._where, launch).start_of(launch))
        if job and self._marked:
            fixed = f"{self.name(varying.numbers_of(job, self._marked))}(others)"
        self.say(f"{call}(stream, *{handles}, {', '.join(pointers)}, *{fixed})")

    def _address(self, buffer: Hashable) -> str:
        if not isinstance(buffer, int):
            return "0" if buffer is None else str(generated.table(self._where, buffer).data_ptr())
        if buffer not in self._addressed:
            self._addressed.add(buffer)
            self.say(f"a{buffer} = address(t{buffer})")
        return f"a{buffer}"

    def function(self) -> Run:
        text = "\n    ".join(["def run(tensors, addresses, others=None):", *self._lines])
        exec(_compiled(text), self._names)
        return self._names["run"]  # type: ignore[return-value]


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> Any:
    return compile(text, "<a plan of portable_fusions>", "exec")


def write(
    script: Script, program: Program, stages: Sequence[Group | Left], allocator: Allocator = _plain
) -> None:
    """All that the program does, and the return of its results."""
    wholes = _wholes(program, stages)
    freed: dict[int, list[int]] = {}  # by the step that uses them last
    for stage in stages:
        made = list(stage.allocated) if isinstance(stage, Group) else []
        if isinstance(stage, Group):
            for buffer in made:
                script.allocate(wholes[buffer], allocator)
            for job in stage.jobs:
                script.launch(job.launch, job)
            steps = program.steps[stage.steps.start : stage.steps.stop]
            written = {ref.buffer for step in steps for ref in step.written}
            for buffer in written.intersection(program.written_inputs):  # unseen by autograd
                script.say(f"{script.name(torch.autograd.graph.increment_version)}(t{buffer})")
        else:
            for step in program.steps[stage.steps.start : stage.steps.stop]:
                made += _write_step(script, step, wholes)
        for buffer in made:
            freed.setdefault(max(program.last_uses.get(buffer, 0), stage.steps.start), []).append(
                buffer
            )
        if dead := [buffer for index in stage.steps for buffer in freed.pop(index, ())]:
            script.say(f"del {', '.join(f't{buffer}' for buffer in dead)}")
    script.say(f"return {_returned(script, program, wholes)}")


def _wholes(program: Program, stages: Sequence[Group | Left]) -> dict[int, Ref]:
    """Each buffer's tensor. One that is returned as one view of it all is made in that shape."""
    wholes = {number: buffer.whole for number, buffer in enumerate(program.buffers)}
    allocated = {
        buffer for stage in stages if isinstance(stage, Group) for buffer in stage.allocated
    }
    returned = [each.ref for each in program.results if isinstance(each, Result)]
    for ref in returned:
        whole, is_alone = (
            wholes[ref.buffer],
            sum(each.buffer == ref.buffer for each in returned) == 1,
        )
        covers = layout.extent(ref.shape, ref.strides) == layout.extent(whole.shape, whole.strides)
        if ref.buffer in allocated and is_alone and covers and ref.dtype == whole.dtype:
            wholes[ref.buffer] = ref
    return wholes


def _write_step(script: Script, step: Step, wholes: Mapping[int, Ref]) -> list[int]:
    """Returns the buffers that it makes."""

    def spelled(value: Any) -> str:
        if isinstance(value, Ref):
            is_whole = value == wholes[value.buffer]
            return f"t{value.buffer}" if is_whole else _view_of(script, value, wholes)
        is_nested = isinstance(value, list) and any(refs_in(value))
        return f"[{', '.join(map(spelled, value))}]" if is_nested else script.name(value)

    given = ", ".join(f"{key}={spelled(step.arguments[key])}" for key in step.given)
    names = ", ".join(f"t{ref.buffer}" if ref else "_" for ref in step.made)
    targets = f"[{names}]" if aten.returns_several(step.op) else names
    script.say(f"with {script.name(aten.below_autocast)}():  # which has had its say already")
    script.say(f"    {targets} = {script.name(aten.unwrapped(step.op))}({given})")
    return [ref.buffer for ref in step.made if ref]


def _view_of(script: Script, ref: Ref, wholes: Mapping[int, Ref]) -> str:
    root = f"t{ref.buffer}"
    if ref.dtype != wholes[ref.buffer].dtype:
        return f"{script.name(view)}({root}, {script.name(ref)})"
    start = f"{root}.storage_offset() + " * (ref.buffer < script.inputs)
    return f"{root}.as_strided({ref.shape}, {ref.strides}, {start}{ref.offset})"


def _returned(script: Script, program: Program, wholes: Mapping[int, Ref]) -> str:
    names: dict[int, str] = {}
    for result in program.results:
        if id(result) in names:
            continue
        if not isinstance(result, Result):
            names[id(result)] = script.name(result)
            continue
        ref, root = result.ref, f"t{result.ref.buffer}"
        if result.is_whole or wholes[ref.buffer] is ref:
            names[id(result)] = root
            continue
        names[id(result)] = name = f"view_{len(names)}"
        script.say(f"{name} = {_view_of(script, ref, wholes)}")
    listed = "".join(f"{names[id(each)]}, " for each in program.results)
    return f"({listed})" if program.returns_tuple else listed.removesuffix(", ")
