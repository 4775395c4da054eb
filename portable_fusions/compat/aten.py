"""Hearing the ATen ops that eager makes of a call, and reading their schemas."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensorMode", "Listener", "Schema", "below_autocast", "schema_of", "storage_of"]


class Listener(TorchDispatchMode):
    """A subclass's ``hear`` is given each op, once autocast and the composite ops are behind."""

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.hear(op, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first op imports Dynamo, which takes seconds


class Schema(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.parameters, args, strict=False)), **kwargs}


@functools.cache
def schema_of(op: Any) -> Schema:
    """An op that changes only a tensor's shape in place has written nothing."""
    arguments, is_reshape = op._schema.arguments, torch.Tag.inplace_view in op.tags
    return Schema(
        op._schema.name.partition("::")[2],
        tuple(each.name for each in arguments),
        {each.name: each.default_value for each in arguments if each.has_default_value()},
        tuple(
            a.name for a in arguments if a.alias_info and a.alias_info.is_write and not is_reshape
        ),
    )


def storage_of(tensor: torch.Tensor) -> Hashable:
    """Equal for views of one storage. It keeps no memory alive, and is never given to another."""
    return StorageWeakRef(tensor.untyped_storage())


below_autocast = torch._C._DisableAutocast
