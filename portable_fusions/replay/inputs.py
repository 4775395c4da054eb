"""How the arguments of a decoder's layers reach a graph."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from portable_fusions.replay.steps import CONSTANTS, Pending, Step
from portable_fusions.spec import PLAIN, Unsupported


class Inputs:
    """A step's arguments, by how they reach a graph. Steps of one ``form`` can share a capture.

    ``copied`` go into its buffers: the hidden states and the rotary tables. ``passed`` go around
    it, to the cache and to attention. ``places`` has the positions in those lists, by identity.
    """

    def __init__(self, step: Step) -> None:
        self.copied: list[torch.Tensor] = [step.hidden]
        self.passed: list[Any] = []
        self.places: dict[int, range | int] = {}
        calls: list[Hashable] = []
        known: dict[Hashable, Hashable] = {}
        for layer, args, kwargs, _ in step.calls:
            given = (*args, *kwargs.values())
            key = (*kwargs, *map(id, given))  # most layers get the very same arguments
            if key not in known:
                known[key] = (*kwargs, *map(self._place, given))
            calls += layer, known[key]
        self.cache = step.cache
        if not all(map(_is_copyable, self.copied)):
            raise Unsupported("the hidden states or the tables are not plain, dense and aligned")
        self.form: Hashable = (*layouts(self.copied), *calls, self.places.get(id(self.cache)))

    def _place(self, value: Any) -> Hashable:
        if type(value) in CONSTANTS:
            return (repr(value),)  # which tells -0.0 from 0.0
        if type(value) is Pending:
            return Pending, value.index
        place = self.places.get(id(value))
        if place is None:
            if type(value) is tuple:
                place = range(len(self.copied), len(self.copied) + len(value))
                self.copied += value
            else:
                place = len(self.passed)
                self.passed.append(value)
            self.places[id(value)] = place
        return place


def like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def layouts(tensors: list[torch.Tensor]) -> list[Hashable]:
    return [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def _is_copyable(tensor: Any) -> bool:
    is_dense = type(tensor) in PLAIN and not tensor.is_nested and tensor.is_contiguous()
    return is_dense and not tensor.data_ptr() % 16
