"""Gives a reduction across memory a cast of its own.

A kernel ends after such a reduction. A wider copy that it shared with later steps would be stored.
"""

from __future__ import annotations

from dataclasses import replace

from portable_fusions.compiler import reductions
from portable_fusions.compiler.editing import Editor
from portable_fusions.compiler.program import Program, Step


def recast(program: Program) -> Program:
    editor = Editor(program)
    for index, step in enumerate(program.steps):
        cast = editor.steps[-1] if editor.steps else step
        is_across = _is_widening(cast) and _reduces_across(step, cast.result.buffer)
        if not is_across or program.last_uses[cast.result.buffer] == index:
            editor.steps.append(step)
        else:
            own = editor.new(cast.result.shape, cast.result.dtype, cast.result.strides)
            given = {**step.arguments, "self": replace(step.operands[0], buffer=own.buffer)}
            editor.steps[-1:] = replace(cast, made=(own,)), replace(step, arguments=given), cast
    return editor.program()


def _is_widening(step: Step) -> bool:
    return step.name == "_to_copy" and step.result.dtype.itemsize > step.operands[0].dtype.itemsize


def _reduces_across(step: Step, buffer: int) -> bool:
    if step.name not in reductions.BY_NAME or not step.arguments.get("dim"):
        return False
    x = step.operands[0]
    return (
        x.buffer == buffer
        and bool(x.shape)
        and all(x.strides[a] > 1 for a in step.arguments["dim"])
    )
