"""The memory through which a captured trace takes its inputs and gives its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from portable_fusions import layout
from portable_fusions.compat import aten
from portable_fusions.spec import PLAIN, Unsupported


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All memory from its first element to its last."""
    return tensor.as_strided((layout.extent(tensor.shape, tensor.stride()),), (1,))


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    is_dense = not layout.may_overlap_itself(tensor.shape, tensor.stride())
    return is_dense and tensor.numel() == _whole(tensor).numel() > 0


def is_plain(tensor: torch.Tensor, where: torch.device) -> bool:
    is_usual = type(tensor) in PLAIN and tensor.layout == torch.strided and tensor.device == where
    return is_usual and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())


class Buffers:
    """For calls like one that has run, with ``copied`` inputs at these positions.

    All layers share them. They lie outside the graphs' pool, so a graph keeps nothing there.
    """

    def __init__(
        self, inputs: Sequence[Any], copied: list[int], results: Sequence[Any], where: torch.device
    ) -> None:
        given = {aten.storage_of(each) for each in inputs if torch.is_tensor(each)}
        made = [each for each in results if torch.is_tensor(each)]
        if not all(is_plain(each, where) for each in (*made, *(inputs[i] for i in copied))):
            raise Unsupported("a tensor is not a plain one on its device")
        if any(each.requires_grad or aten.storage_of(each) in given for each in made):
            raise Unsupported("a result is a view of an input, or needs gradients")
        self._inputs = {position: layout.empty_as(inputs[position]) for position in copied}
        self._fills = [(position, _filler(each)) for position, each in self._inputs.items()]
        self._outputs: dict[int, torch.Tensor] = {}  # by the first result that is in that memory
        self._makers = [self._maker(results, position) for position in range(len(results))]
        held = *self._inputs.values(), *self._outputs.values()
        self.size = sum(each.untyped_storage().nbytes() for each in held)

    def _maker(self, results: Sequence[Any], position: int) -> Callable[[dict[int, Any]], Any]:
        """From copies of the outputs, to that result. Results that share memory still do."""
        result = results[position]
        if not torch.is_tensor(result):
            return lambda copies: result
        storage = aten.storage_of(result)
        sharers = [
            i for i, x in enumerate(results) if torch.is_tensor(x) and aten.storage_of(x) == storage
        ]
        first, geometry = sharers[0], (result.shape, result.stride(), result.storage_offset())
        if result.dtype != results[first].dtype:
            raise Unsupported("its results view one memory in two dtypes")
        owner = next((results[i] for i in sharers if _fills_its_memory(results[i])), None)
        if position == first:
            self._outputs[first] = torch.empty_like(_whole(result) if owner is None else owner)
        if result is owner:
            return lambda copies: copies[first]
        return lambda copies: copies[first].as_strided(*geometry)

    def work(self, run: Callable[..., Any], inputs: Sequence[Any]) -> None:
        """What a graph holds."""
        results = run(*(self._inputs.get(i, each) for i, each in enumerate(inputs)))
        for position, output in self._outputs.items():
            _whole(output).copy_(_whole(results[position]))

    def around(self, replay: Callable[[], Any], inputs: Sequence[Any]) -> list[Any]:
        """A call's results, in memory of their own."""
        for position, fill in self._fills:
            fill(inputs[position])
        replay()
        copies = {position: output.clone() for position, output in self._outputs.items()}
        return [make(copies) for make in self._makers]


def _filler(buffer: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    if layout.may_overlap_itself(buffer.shape, buffer.stride()):
        return lambda tensor: _span(buffer).copy_(_span(tensor))
    return buffer.copy_
