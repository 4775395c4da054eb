"""Writes down the torch calls that some code makes, as a graph that the compiler can take.

A tape is only as good as the watch on that code, and holds only for tensors of the same layouts.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from portable_fusions import compat
from portable_fusions.compat import aten
from portable_fusions.spec import Unsupported

_OF_LAYOUT = {
    *("__get__", "__len__", "size", "dim", "stride", "numel", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex"),
}
_IN_PLACE = re.compile(r"__setitem__|__i(?!nt|nv|ter|ndex)[a-z]+__|.*[^_]_")
_OPERATORS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


class Tape(TorchFunctionMode):
    """``inputs`` are the given tensors, and then all others that the code has used.

    Each node keeps its value, as a traced one does. ``has_asked`` tells if a layout was read.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.graph, self.has_asked = Graph(), False
        self.inputs: list[torch.Tensor] = []
        self._nodes: dict[int, Node] = {}
        self._last_input: Node | None = None
        self._kept: set[Any] = set()  # the memory of those others
        for each in inputs:
            self._input(each)

    def _input(self, tensor: torch.Tensor) -> Node:
        graph, last = self.graph, self._last_input
        with graph.inserting_after(last) if last else graph.inserting_before():
            self._last_input = graph.placeholder(f"input_{len(self.inputs)}")
        self.inputs.append(tensor)
        return self._noted(self._last_input, tensor)

    def _noted(self, node: Node, value: Any) -> Node:
        node.meta["example_value"] = value
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        for position, part in enumerate(value if isinstance(value, tuple | list) else ()):
            self._noted(self.graph.call_function(operator.getitem, (node, position)), part)
        return node

    def spelled(self, value: Any) -> Any:
        """With a node for each tensor in it."""

        def node(each: Any) -> Any:
            if isinstance(each, torch.Tensor) and id(each) not in self._nodes:
                self._kept.add(aten.storage_of(each))
                return self._input(each)
            return self._nodes[id(each)] if isinstance(each, torch.Tensor) else each

        return map_aggregate(value, node)

    def add(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        """A call that has been made unheard."""
        self._noted(self.graph.call_function(function, self.spelled(tuple(args))), result)

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        given, keywords = self.spelled((args, kwargs))
        is_in_place = bool(_IN_PLACE.fullmatch(name) or kwargs.get("inplace"))
        if "out" in kwargs or (is_in_place and aten.storage_of(args[0]) in self._kept):
            raise Unsupported("its layers write to a tensor that they keep")
        if compat.may_be_autocasting():
            raise Unsupported("its layers turn autocast on")
        result = function(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        if not any(isinstance(each, torch.Tensor) for each in parts) and name != "__setitem__":
            if name not in _OF_LAYOUT:
                raise Unsupported("what its layers run depends on the data")
            self.has_asked = True
        elif name == "__get__":
            attribute = function.__self__.__name__
            self._noted(self.graph.call_function(getattr, (*given, attribute)), result)
        elif name not in _OPERATORS and _is_method(function, name):
            self._noted(self.graph.call_method(name, given, keywords), result)
        else:
            target: Any = _OPERATORS.get(name, function)
            self._noted(self.graph.call_function(target, given, keywords), result)
        return result


def _is_method(function: Any, name: str) -> bool:
    return inspect.ismethoddescriptor(function) or getattr(torch.Tensor, name, None) is function
