"""Finds the sets that traced code has made, and where it reads their order.

Dynamo keeps the order of their filling, where eager goes by their members' hashes.
"""

from __future__ import annotations

from typing import Any

_KINDS = "SetVariable", "FrozensetVariable"
_BLIND = len, bool, isinstance, set, frozenset, sorted  # if given no keyword, such as `key`
_ITERATING = {
    *("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX"),
    *("LIST_EXTEND", "INPLACE_ADD", "CALL_FUNCTION_EX"),
}
_TAKING = ("LOAD_ATTR", "pop"), ("LOAD_METHOD", "pop"), ("BINARY_OP", 13)  # the last is `+=`


def is_new(variable: Any) -> bool:
    """Whether it is a set of several members that the traced code has made."""
    return type(variable).__name__ in _KINDS and not variable.source and len(variable.items) > 1


def read_by_step(step: Any, stack: list[Any]) -> list[Any]:
    """The new sets whose order that instruction may read, other than by a call."""
    is_reading = step.opname in _ITERATING or (step.opname, step.argval) in _TAKING
    operands = stack[-2:] if step.opname == "CALL_FUNCTION_EX" else stack[-1:]
    return [*filter(is_new, operands)] if is_reading else []


def read_by_call(callee: Any, args: Any, kwargs: Any) -> list[Any]:
    """Likewise, for a callee whose own steps are not traced."""
    found = [*filter(is_new, (*args, *kwargs.values()))]
    return [] if found and not kwargs and vars(callee.realize()).get("fn") in _BLIND else found


def _is_data(key: Any) -> bool:
    """Other members hash by their addresses, which differ between the calls of one trace."""
    variable = key.vt.realize()
    is_plain = type(variable).__name__ in ("ConstantVariable", "TupleVariable")
    return is_plain and variable.is_python_constant()


class NewSets:
    """Those of one trace whose order is read. ``members`` has the constants that each has held."""

    def __init__(self) -> None:
        self.members: list[set[Any]] = []

    def order(self, variable: Any) -> bool:
        """As eager would, unless members collide. Returns False if they are not all plain data."""
        if not all(map(_is_data, variable.items)):
            return False
        by_value = {each.vt.as_python_constant(): each for each in variable.items}
        members = set(iter(by_value))
        for key in [by_value[each] for each in members]:
            variable.items[key] = variable.items.pop(key)
        self.members.append(members)
        return True
