"""The names that a function's code uses."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any


@functools.lru_cache(maxsize=2048)
def instructions(code: types.CodeType) -> tuple[tuple[str, Any], ...]:
    """Each one's name and argument, and then those of the functions that it defines."""
    own = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    inner = (instructions(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(each for each in itertools.chain(own, *inner) if each[0] != "EXTENDED_ARG")


def global_names(code: types.CodeType) -> list[str]:
    return [*dict.fromkeys(name for step, name in instructions(code) if step == "LOAD_GLOBAL")]


def attribute_names(code: types.CodeType) -> list[str]:
    loads = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
    return [*dict.fromkeys(name for step, name in instructions(code) if step in loads)]


def paths(code: types.CodeType) -> Iterable[tuple[str, ...]]:
    """Each dotted name that starts outside the function, as ``torch.nn.functional.silu`` does."""
    found: list[tuple[str, ...]] = []
    is_open = False
    for step, name in instructions(code):
        if step == "LOAD_GLOBAL" or (step == "LOAD_DEREF" and name in code.co_freevars):
            found.append((name,))
            is_open = True
        elif is_open and step in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] += (name,)
        else:
            is_open = False
    return dict.fromkeys(found)
