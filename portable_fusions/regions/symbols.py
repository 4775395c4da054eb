"""Spells out what a function computes, by running it on symbols in place of tensors.

Two functions with the same formula make the same calls on the same operands. One that branches on
a tensor's values, shape or dtype, or does anything that its result does not show, has no formula.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

CONSTANTS = (bool, int, float, str, type(None), type(Ellipsis), torch.dtype, torch.device)


class Recorder(TorchFunctionMode):
    """Makes symbols. While it is entered, no torch function runs: each gives a symbol too.

    Symbols say that they are on ``device``. Without one, code that asks has no formula.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        super().__init__()
        self.floats: list[float] = []
        self.device = device
        self._steps: list[str] = []
        self._has_refused = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Symbol:
        return self.call(function.__name__, *args, **(kwargs or {}))

    def formula(self, work: Callable[[], Any]) -> str | None:
        try:
            with self:
                text = self._spell(work())
        except Exception:  # it is someone else's code, on operands that it never expected
            return None
        return None if self._has_refused or any(s not in text for s in self._steps) else text

    def refuse(self) -> NoReturn:
        self._has_refused = True  # in case the function catches the error
        raise TypeError("this has no formula")

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Symbol:
        """One step. Spellings of the same call get the same text."""
        if name == "float":
            name, args = "to", (*args, torch.float32)
        elif name == "type_as":
            name, args = "to", (args[0], args[1].dtype)
        elif name in ("add", "mul") and not isinstance(args[0], Symbol):
            args = args[::-1]
        if "dim" in kwargs:
            args = (*args, kwargs.pop("dim"))
        keywords = [f"{key}={self._spell(value)}" for key, value in sorted(kwargs.items())]
        self._steps.append(f"{name}({', '.join([*map(self._spell, args), *keywords])})")
        return Symbol(self, self._steps[-1], parts=args[1] if name == "chunk" else None)

    def _spell(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.text
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._spell, value))}]"
        if isinstance(value, slice):
            return f"slice{self._spell([value.start, value.stop, value.step])}"
        if type(value) not in CONSTANTS:
            self.refuse()
        if type(value) is float:
            self.floats.append(value)
        return repr(value)


def _operator(name: str, order: int = 1) -> Callable[..., Symbol]:
    def apply(symbol: Symbol, *others: Any) -> Symbol:
        return symbol.recorder.call(name, *(symbol, *others)[::order])

    return apply


class Symbol:
    """A tensor, or its shape or dtype, known only by the text of what made it."""

    def __init__(self, recorder: Recorder, text: str, parts: int | None = None) -> None:
        self.recorder, self.text, self._parts = recorder, text, parts

    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        return NotImplemented  # torch lets a class with this method through to the recorder

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape"):
            return self.recorder.call(name, self)
        if name == "device" and self.recorder.device:
            return self.recorder.device
        if not callable(getattr(torch.Tensor, name, None)):
            self.recorder.refuse()
        return functools.partial(self.recorder.call, name, self)

    def __iter__(self) -> Iterator[Symbol]:
        if self._parts is None:
            self.recorder.refuse()
        return iter([self[part] for part in range(self._parts)])

    def _refuse(self, *others: Any) -> NoReturn:
        self.recorder.refuse()

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __repr__ = _refuse
    __add__, __radd__ = _operator("add"), _operator("add", -1)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", -1)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", -1)
    __neg__, __pow__, __rpow__ = _operator("neg"), _operator("pow"), _operator("pow", -1)
    __floordiv__, __getitem__ = _operator("floor_divide"), _operator("getitem")
    __iadd__, __imul__ = _operator("add_"), _operator("mul_")
