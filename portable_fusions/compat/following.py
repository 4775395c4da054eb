"""Takes a whole model's trace past steps that end a block's. Import it late.

Code around the blocks asks whether a mask has padding, and whether a graph is being captured.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo import exc
from torch._dynamo.variables import constant, tensor

from portable_fusions.compat.namespaces import home_of


def prepare(frame: Any, condition_of: Callable[[Any], Any], branches: list[Any]) -> None:
    """Before each instruction. A branch that is followed goes to ``branches``, with its way."""
    name = frame.instructions[frame.instruction_pointer or 0].opname
    if name.startswith("POP_JUMP") and name.endswith(("_TRUE", "_FALSE")):
        top = frame.stack[-1].realize()
        if type(top) is tensor.TensorVariable and (condition := condition_of(top.as_proxy().node)):
            branches.append((condition, truth := condition(frame.output.local_scope)))
            frame.stack[-1] = constant.ConstantVariable.create(truth)


def is_question(function: Any, cursor: Any) -> bool:
    """Whether a whole model's trace asks if a graph is being captured."""
    is_asking = getattr(function, "__name__", "") == "is_current_stream_capturing"
    return bool(is_asking and cursor and cursor.condition_of and home_of(function) == "torch")


def answer_of(question: Callable[[], bool], tx: Any, tests: list[Callable[[], bool]]) -> Any:
    """It is asked for real, here and before each call. A torch without that vendor raises."""

    def ask() -> Any:
        try:
            return question()
        except RuntimeError:
            return RuntimeError

    answer = ask()
    tests.append(lambda: ask() is answer)
    if answer is RuntimeError:
        exc.raise_observed_exception(answer, tx)
    return constant.ConstantVariable.create(answer)
