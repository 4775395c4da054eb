"""Copies of a model and of its arguments, through which no call reaches the originals."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.nn import Parameter

from portable_fusions.compat import aten
from portable_fusions.patching import unpatch
from portable_fusions.regions.finding import modules_of
from portable_fusions.spec import first_line

Value = TypeVar("Value")


class _Detaching(torch.overrides.TorchFunctionMode):
    """``deepcopy`` refuses a tensor that has a history."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), args[1])
        return function(*args, **kwargs or {})


def of(value: Value, shared: Sequence[Parameter] = ()) -> Value:
    """A deep copy, which has the memory of the ``shared`` parameters."""
    memo = {id(each): _alias(each) for each in shared}
    try:
        with _Detaching():
            return copy.deepcopy(value, memo)
    except TypeError as error:
        problem = f"compare works on copies, and copy.deepcopy fails: {first_line(error)}"
        raise TypeError(problem) from error


def _alias(weight: Parameter) -> Parameter:
    """Another object, since moving a module assigns to each parameter's ``data``."""
    if type(weight) is not Parameter:
        return weight
    alias = Parameter(weight.detach(), weight.requires_grad)
    vars(alias).update(vars(weight))
    return alias


def require_own_code(model: Any, shared: Sequence[Parameter]) -> None:
    """A copy keeps the very function that was assigned as ``forward``, and what that calls."""
    first, second = (modules_of(unpatch(of(model, shared))) for _ in range(2))
    for module, twin in zip(first, second, strict=True):
        if (forward := vars(module).get("forward")) and forward is vars(twin).get("forward"):
            raise ValueError(
                f"compare works on copies, but the forward of a {type(module).__name__} is a "
                "function that would still run the original: bind it with types.MethodType"
            )


class Written(BaseException):
    """It passes the model's own ``except Exception``."""


class Sparing(aten.Listener):
    """Raises :class:`Written` in place of any op that would write to one of these parameters."""

    def __init__(self, shared: Sequence[Parameter]) -> None:
        super().__init__()
        self._spared = {*map(_memory, shared)}

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = aten.schema_of(op)
        for name in schema.written:
            given = schema.by_name(args, kwargs).get(name)
            targets = given if isinstance(given, tuple | list) else [given]
            if any(torch.is_tensor(x) and _memory(x) in self._spared for x in targets):
                raise Written
        return op(*args, **kwargs)


def _memory(tensor: torch.Tensor) -> Any:
    return aten.storage_of(tensor) if tensor.layout == torch.strided else id(tensor)
