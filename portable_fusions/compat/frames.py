"""Where in the user's code a trace has ended, and the rules by which a module's ends early."""

from __future__ import annotations

import dataclasses
import re
import types
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from portable_fusions.compat.namespaces import is_standard

NEUTRAL = "portable_fusions_part_"  # begins each name that stands for one of the user's
READS_A_NAME = "it does more with a part's name than to look it up"
_OF_ONE = "LOAD_ATTR", "LOAD_METHOD", "FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE", "GET_ITER"
_IN_MODULE = re.compile(r"L\['args'\]\[\d+\](\._modules\['[^']*'\])*(\.\w+)?")
_ADDRESSES = "data_ptr", "const_data_ptr", "untyped_storage", "storage", "__cuda_array_interface__"
_OUTLIVES = "it makes an address or a weak reference, whose tensor a trace would free too soon"
_SUBSCRIPT = "BINARY_OP", 26  # from Python 3.14 on
_MOST_ROUNDS = 16  # of a counting loop, each of which a trace would write out


class Place(NamedTuple):
    """The text of one instruction. Python 3.10 gives only its line."""

    code: types.CodeType
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None


@dataclasses.dataclass
class Cursor:
    """Follows Dynamo's frames through a trace that may be split where it fails.

    ``objection`` says why a module must be called from Python, and ``culprit`` is the one that it
    has named. ``varying`` has classes, each with an attribute that differs in all its instances.
    A whole model's trace has ``condition_of``, by which it may follow a branch on a tensor.
    """

    objection: Callable[[torch.nn.Module], str | None]
    varying: Collection[tuple[type, str]]
    is_renamed: bool = False
    condition_of: Callable[[torch.fx.Node], Callable[[Any], bool] | None] | None = None
    frame: Any = None
    culprit: torch.nn.Module | None = None
    _rounds: Counter[Any] = dataclasses.field(default_factory=Counter)

    def refusal(self, frame: Any) -> str | None:
        """Why the frame's next instruction must stay Python."""
        self.frame, step = frame, frame.instructions[frame.instruction_pointer or 0]
        if self.is_renamed and _reads_a_name(frame.stack, step):
            return READS_A_NAME
        if reason := self._bar_to(step, frame.stack):
            frame.current_instruction = step
            return reason
        if frame.current_instruction.opname == "FOR_ITER" and frame.stack:
            counts = type(vars(frame.stack[-1]).get("value")) is int
            self._rounds[frame, step.offset] += counts
            if self._rounds[frame, step.offset] > _MOST_ROUNDS:
                return f"it has a loop of more than {_MOST_ROUNDS} rounds"
        return None

    def _bar_to(self, step: Any, stack: list[Any]) -> str | None:
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval in _ADDRESSES:
                return _OUTLIVES
            is_named = step.argval in self._names
            if is_named and (type(getattr(stack[-1], "value", None)), step.argval) in self.varying:
                return f"it reads {step.argval}, which differs from block to block"
        elif (
            step.opname in ("BINARY_SUBSCR", "STORE_SUBSCR")
            or (step.opname, step.arg) == _SUBSCRIPT
        ):
            if type(_held(stack[-2])) is list or _kind(stack[-2]) == "ListVariable":
                is_open = stack[-2].source and _kind(stack[-1].realize()) == "SymNodeVariable"
                return "it picks from a list by a number that changes" if is_open else None
        elif step.opname.startswith("CALL"):
            operands = stack[-(step.arg or 0) - 2 :]
            callees = [*map(_function, operands[:2])]
            if any(each is weakref.ref or each is weakref.proxy for each in callees):
                return _OUTLIVES
            has_symbol = any(type(each).__name__ == "SymNodeVariable" for each in operands)
            if has_symbol and any(each is range for each in callees):
                return "it has a loop whose rounds change with a length"
        return None

    def __post_init__(self) -> None:
        self._names = {name for _, name in self.varying}

    def places(self) -> list[Place]:
        """Of the last instruction, and then of each call that led to it."""
        found, frame = [], self.frame
        while frame is not None:
            positions = getattr(frame.current_instruction, "positions", None)
            is_known = positions and None not in positions
            module = str(frame.f_globals.get("__name__"))
            if module != "torch.nn.modules.module" and not is_standard(module):
                span = positions if is_known else [frame.lineno or 0]
                found.append(Place(frame.f_code, *span))  # type: ignore[misc]
            frame = getattr(frame, "parent", None)
        return found[:-1]  # the outermost is this library's


def _held(variable: Any) -> Any:
    """Its value, if it has a plain one. This adds no guard."""
    if type(variable).__name__.startswith("Lazy"):
        return _held(variable.unwrap()) if variable.is_realized() else variable.peek_value()
    return getattr(variable, "__dict__", {}).get("value")


def _kind(variable: Any) -> str:
    is_lazy = type(variable).__name__.startswith("Lazy")
    return type(variable.unwrap() if is_lazy else variable).__name__


def _function(variable: Any) -> Any:
    if type(variable).__name__.startswith("Lazy") and variable.is_realized():
        variable = variable.unwrap()
    return getattr(variable, "__dict__", {}).get("fn") or _held(variable)


def _is_name(variable: Any) -> bool:
    return type(value := _held(variable)) is str and value.startswith(NEUTRAL)


def _is_modules(variable: Any) -> bool:
    """Whether it is a module, one of its attributes, or a method or the keys of such."""
    for name in ("obj", "dv_dict"):
        variable = getattr(variable, "__dict__", {}).get(name, variable)
    source = getattr(variable, "source", None)
    text = source and (source.name() if callable(source.name) else source.name)
    return bool(text and _IN_MODULE.fullmatch(text))


def _reads_a_name(stack: list[Any], step: Any) -> bool:
    """Whether this instruction could tell a neutral name from the user's."""
    if step.opname.startswith("CALL"):
        operands = stack[-(step.arg or 0) - 2 :]
        first = next((i for i, each in enumerate(operands) if _is_name(each)), 0)
        return first > 0 and not any(map(_takes_any_name, operands[: min(first, 2)]))
    *_, below, top = None, None, *stack[-2:]
    if step.opname in _OF_ONE:
        return _is_name(top)
    if step.opname == "CONTAINS_OP":
        return _is_name(top) or (_is_name(below) and not _is_modules(top))
    if step.opname.startswith("BINARY"):
        return _is_name(below) or (_is_name(top) and not _is_modules(below))
    return step.opname == "COMPARE_OP" and _is_name(top) != _is_name(below)


def _takes_any_name(callee: Any) -> bool:
    """Python's own code is followed in its turn."""
    function = _function(callee)
    return isinstance(function, types.FunctionType) or function is isinstance or _is_modules(callee)
