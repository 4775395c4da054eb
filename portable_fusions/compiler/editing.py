"""Makes one program from another, with some steps spelled in other ATen ops."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from portable_fusions import layout
from portable_fusions.compat import aten
from portable_fusions.compiler.program import Buffer, Program, Ref, Step
from portable_fusions.spec import Shape


class Editor:
    """The old program's buffers keep their numbers. Its steps must each be kept or replaced."""

    def __init__(self, program: Program) -> None:
        self.old, self.steps = program, list[Step]()
        self._buffers = list(program.buffers)

    def new(self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Ref:
        whole = Ref(
            len(self._buffers), shape, strides or layout.dense(shape, dtype).strides, 0, dtype
        )
        self._buffers.append(Buffer(whole))
        return whole

    def is_aligned(self, ref: Ref) -> bool:
        start = self._buffers[ref.buffer].alignment, ref.offset * ref.dtype.itemsize
        return math.gcd(*start) == layout.WIDEST_ACCESS

    def add(self, op: Any, made: Ref, *args: Any, **kwargs: Any) -> Ref:
        """Eager must lay the op's result out as ``made``, since a kernel may be refused."""
        schema = aten.schema_of(op)
        given = schema.by_name(args, kwargs)
        arguments = {key: given.get(key, schema.defaults.get(key)) for key in schema.parameters}
        self.steps.append(Step(op, schema.name, arguments, tuple(given), (made,), ()))
        return made

    def program(self) -> Program:
        return replace(self.old, buffers=tuple(self._buffers), steps=tuple(self.steps))
