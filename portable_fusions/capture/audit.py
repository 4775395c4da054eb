"""Holds a trace to the torch calls that a block's own code makes, before it is trusted.

The code runs once, for its result, and its calls are noted. The graph is then walked with each
call answered from those notes. So nothing is computed twice, and no data can hide a difference.
"""

from __future__ import annotations

import collections
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from portable_fusions import compat
from portable_fusions.spec import PLAIN, Unsupported

# What a graph may ask of a tensor where the code has not, or has asked in another way.
_QUESTIONS = "size", "stride", "storage_offset", "numel", "item", "__get__"
_UNTRACED = "__get__", "_set_grad_enabled", "_assert"  # where they return None
# The calls by which a graph reads these attributes of a tensor.
_ATTRIBUTES = {"_get_data_attr": "data", "numpy_T": "T", "mT": "mT", "matrix_H": "H", "mH": "mH"}
_CONSTANTS = int, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format


class _Call(NamedTuple):
    """``outline`` is its result, with a maker of a stand-in in the place of each tensor.

    ``numbers`` are those tensors'.
    """

    function: Any
    arguments: Any
    outline: Any
    numbers: list[int]
    is_view: bool = False  # by plain indexing, which Dynamo drops if it goes unused


class _Listener(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._numbers, self._default_device = WeakIdKeyDictionary(), torch.get_default_device()

    def __torch_function__(
        self, function: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(kind not in PLAIN for kind in kinds):
            return NotImplemented  # the subclass goes first, and its own calls are heard
        return self.hear(function, args, kwargs or {})

    def hear(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def number(self, result: Any, numbers: list[int]) -> None:
        self._numbers.update(zip(_tensors_in(result), numbers, strict=True))

    def spell_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A graph names the default device, where the code leaves it to a mode."""
        named, default = kwargs.get("device"), self._default_device
        is_default = named is None or named in (default, torch.device(default.type))
        return self.spell(
            (args, {k: v for k, v in kwargs.items() if k != "device" or not is_default})
        )

    def spell(self, value: Any) -> Any:
        """Equal for the same constants, the same inputs, and the results of the same calls."""
        if isinstance(value, torch.Tensor):
            return ("result", self._numbers[value]) if value in self._numbers else id(value)
        if isinstance(value, torch.nn.Module):
            return id(value)
        if isinstance(value, tuple | list):
            return [*map(self.spell, value)]
        if isinstance(value, Mapping):
            return {key: self.spell(each) for key, each in value.items()}
        if isinstance(value, slice):
            return "slice", self.spell((value.start, value.stop, value.step))
        if isinstance(value, float):  # NumPy's too
            return float.__repr__(value)
        return repr(value) if isinstance(value, _CONSTANTS) else type(value)


def _map(result: Any, function: Callable[[Any], Any]) -> Any:
    is_several = isinstance(result, tuple | list)
    return type(result)([*map(function, result)]) if is_several else function(result)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    parts = value if isinstance(value, tuple | list) else [value]
    return [each for each in parts if isinstance(each, torch.Tensor)]


class Notes(_Listener):
    """The calls that ``work`` makes, and its ``result``. It keeps no other tensor alive."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._serial = itertools.count()
        with self:
            self.result = work()

    def hear(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        function, args = _as_indexing(function, args)
        made = _tensors_in(result)
        if made or (result is None and _name(function) not in _UNTRACED):
            outline = _map(result, lambda each: _outline(each, args))
            numbers = [next(self._serial) for _ in made]
            is_view = _name(function) == "__getitem__" and not _tensors_in(args[1])
            self.calls.append(
                _Call(function, self.spell_call(args, kwargs), outline, numbers, is_view)
            )
            self.number(result, numbers)
        return result


def _match(ours: Any, own: Any, is_of_twins: bool) -> bool:
    """For what a spelling does not show. An object from a twin could lead back to that twin."""
    if ours is own or isinstance(own, torch.Tensor):
        return True
    if type(ours) is not type(own) or isinstance(own, Iterator):
        return False
    if isinstance(own, tuple | list | Mapping):
        parts = (each.values() if isinstance(each, Mapping) else each for each in (ours, own))
        return all(_match(a, b, is_of_twins) for a, b in zip(*parts, strict=True))
    is_method = isinstance(own, types.MethodType)
    return ours == own if is_method else not is_of_twins or isinstance(own, (float, *_CONSTANTS))


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", function))


def _as_indexing(function: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """A graph has ``select`` for ``x[i]``, once ``i`` is a symbol."""
    if function in (torch.select, torch.Tensor.select) and len(args) == 3 and args[1] == 0:
        return torch.Tensor.__getitem__, (args[0], args[2])
    return function, args


def _outline(value: Any, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
    """From a call's arguments, to what stands for this part of its result."""
    if not isinstance(value, torch.Tensor):
        return lambda args: value
    for position, argument in enumerate(args):
        if argument is value:
            return operator.itemgetter(position)
    if value.layout != torch.strided or value.is_nested:
        return lambda args: torch.empty(0, device="meta")
    shape, strides, dtype = value.shape, value.stride(), value.dtype
    return lambda args: torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class Walk(_Listener):
    """Raises :class:`Unsupported` where a graph parts from the notes."""

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self._notes, self._ahead = notes, collections.deque(notes.calls)

    def through(self, graph: torch.fx.Graph, inputs: Sequence[Any], skipped: Any) -> Any:
        """The graph's outputs, as stand-ins. Calls to the ``skipped`` functions are left out."""
        *steps, output = graph.nodes
        given = (node for node in steps if node.op == "placeholder")
        values = dict(zip(given, inputs, strict=True))
        for node in steps:
            if node not in values and node.target not in skipped:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._step(node, args, kwargs)
        return map_arg(output.args[0], values.__getitem__)

    def _step(self, node: Any, args: Any, kwargs: Any) -> Any:
        function = getattr(type(args[0]), node.target) if node.op == "call_method" else node.target
        if attribute := _ATTRIBUTES.get(_name(function)):
            function = operator.attrgetter(attribute)
        has_value = compat.traced_value(node) is not None or function is operator.setitem
        if not (node.op.startswith("call") and (has_value or self._is_next(function))):
            raise Unsupported(f"its trace has a step that cannot be checked, {_name(node.target)}")
        with self:
            return function(*args, **kwargs)

    def _is_next(self, function: Any) -> bool:
        return bool(self._ahead) and self._ahead[0].function == function

    def hear(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function, args = _as_indexing(function, args)
        name = _name(function)
        is_question = name in _QUESTIONS or name.lstrip("_").startswith("sym_")
        if is_question and not self._is_next(function):
            return function(*args, **kwargs)
        arguments = self.spell_call(args, kwargs)
        if name == "__getitem__" and self._is_next(torch.Tensor.unbind):
            self._index_rows(function)
        while (
            self._ahead and self._ahead[0].is_view and self._ahead[0][:2] != (function, arguments)
        ):
            self._ahead.popleft()
        if not self._is_next(function):
            raise self._difference(f"calls {name}")
        if arguments != self._ahead[0].arguments:
            raise Unsupported(f"its trace gives {name} other arguments than its code")
        call = self._ahead.popleft()
        result = _map(call.outline, lambda make: make(args))
        self.number(result, call.numbers)
        return result

    def _index_rows(self, getitem: Any) -> None:
        """Unpacking a tensor unbinds it in eager, and takes each row by its index in a graph."""
        call = self._ahead[0]
        (whole, *axis), keywords = call.arguments
        if axis == ["0"] and not keywords:
            self._ahead.popleft()
            self._ahead.extendleft(
                _Call(
                    getitem, [[whole, repr(row)], {}], call.outline[row], [call.numbers[row]], True
                )
                for row in reversed(range(len(call.numbers)))
            )

    def end(self, result: Any, *, is_of_twins: bool) -> None:
        while self._ahead and self._ahead[0].is_view:
            self._ahead.popleft()
        if self._ahead:
            raise self._difference("ends")
        own = self._notes.result
        if self.spell(result) != self._notes.spell(own) or not _match(result, own, is_of_twins):
            raise Unsupported("its trace returns something other than its code does")

    def _difference(self, what: str) -> Unsupported:
        own = f"calls {_name(self._ahead[0].function)}" if self._ahead else "ends"
        return Unsupported(f"its trace {what} where its own code {own}")
