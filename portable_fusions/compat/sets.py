"""Gives the sets that traced code makes eager's order. Dynamo keeps that of their filling."""

from __future__ import annotations

from typing import Any


def _is_data(key: Any) -> bool:
    """Dynamo cannot hash some other constants again, such as functions."""
    variable = key.vt.realize()
    is_plain = type(variable).__name__ in ("ConstantVariable", "TupleVariable")
    return is_plain and variable.is_python_constant()


class NewSets:
    """Those of one trace. ``members`` has the constants that each has held."""

    def __init__(self) -> None:
        self.members: list[set[Any]] = []
        self._ordered: dict[int, tuple[Any, list[Any]]] = {}

    def order(self, variable: Any) -> bool:
        """For whatever is on top of Dynamo's stack. Returns whether it is a new set of several."""
        if type(variable).__name__ != "SetVariable" or variable.source or len(variable.items) < 2:
            return False
        keys = [*variable.items]
        known = self._ordered.get(id(variable), (None, []))[1]
        if [*map(id, keys)] != [*map(id, known)] and all(map(_is_data, keys)):
            by_value = {each.vt.as_python_constant(): each for each in keys}
            members = set(iter(by_value))
            for key in [by_value[each] for each in members]:
                variable.items[key] = variable.items.pop(key)
            self.members.append(members)
            self._ordered[id(variable)] = variable, [*variable.items]
        return True
