"""Runs a stretch of fused ops and views once, and after that only its allocations and launches.

All geometry comes from that run, never from the trace, whose strides can differ from eager's.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from portable_fusions import compat, device, dispatch, ledger
from portable_fusions.compat import untracked_view
from portable_fusions.rewrite import nodes
from portable_fusions.rewrite.concatenation import allocate
from portable_fusions.spec import Op, Scalars, Tensors

_address = torch.Tensor.data_ptr
_NULL = (-1, 0)  # the last of a replay's addresses


class Stretch:
    """A graph of fused ops, views and sizes. It takes its tensors, and then its other inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        stepwise = copy.deepcopy(graph)
        for node in stepwise.nodes:
            if op := nodes.fused_op(node):
                node.target = dispatch.call_site(op)
        self._stepwise = GraphModule({}, stepwise).forward

    def function(self) -> Callable[[Tensors, tuple[Any, ...]], Sequence[Any]]:
        """It replays its latest recording for inputs that differ only in their data."""
        latest: tuple[Any, Any, Any] = (None, None, None)

        def stretch(tensors: Tensors, others: tuple[Any, ...]) -> Sequence[Any]:
            nonlocal latest
            last_context, are_alike, recording = latest
            context = (dispatch.era, torch.is_grad_enabled(), others)
            if context == last_context and are_alike(*tensors):
                addresses = [*map(_address, tensors)]
                if recording and math.gcd(16, *addresses) == 16 and recording.device.is_current():
                    return recording.replay(tensors, addresses)  # type: ignore[no-any-return]
            elif _can_record(tensors, others):
                recorder = _Recorder(tensors)
                results = recorder.run(self._graph, (*tensors, *others))
                if recorder.is_final:
                    latest = context, compat.likeness(*tensors), recorder.recording
                return results
            return self._stepwise(*tensors, *others)  # type: ignore[no-any-return]

        return stretch


def _can_record(tensors: Tensors, others: tuple[Any, ...]) -> bool:
    if dispatch.unplannable(tensors, ()) or not all(map(_is_constant, others)):
        return False
    are_distinct = len(set(map(id, tensors))) == len(tensors)
    is_one_device = len({tensor.device for tensor in tensors}) == 1
    return are_distinct and is_one_device and math.gcd(16, *map(_address, tensors)) == 16


def _is_constant(value: Any) -> bool:
    return type(value) in (int, float, torch.Size)


class Recording:
    """A stretch's work on its roots: the tensors that it is given, and then those it allocates."""

    def __init__(self, where: device.Device) -> None:
        self.device = where
        self.allocators: list[Callable[[], torch.Tensor]] = []
        # Each with the root of each of its pointers, and how many bytes further that points.
        self.launches: list[tuple[Callable[..., None], list[tuple[int, int]], Scalars]] = []
        self.entries: list[ledger.Entry] = []
        # Each is a root, a root and the geometry of its view, or no root and a size.
        self.results: list[tuple[int | None, Any]] = []

    def replay(self, tensors: Tensors, addresses: list[int]) -> list[Any]:
        made = [allocate() for allocate in self.allocators]
        addresses += [*map(_address, made), 0]
        for start, pointers, scalars in self.launches:
            start([addresses[root] + offset for root, offset in pointers], scalars)
        ledger.count(*self.entries)
        roots = [*tensors, *made]
        return [
            rest if root is None else untracked_view(roots[root], *rest) if rest else roots[root]
            for root, rest in self.results
        ]


class _Recorder:
    """Runs a stretch. ``recording`` is None if a step was more than a view or a launch."""

    def __init__(self, tensors: Tensors) -> None:
        self.is_final = True
        self.recording: Recording | None = Recording(device.of(tensors[0].device))
        self._roots = list(tensors)
        # By provenance, since two inputs may share their memory in this call alone.
        self._root_of = {id(tensor): root for root, tensor in enumerate(tensors)}

    def run(self, graph: Graph, inputs: Iterable[Any]) -> list[Any]:
        *steps, output = graph.nodes
        values = dict(zip(steps, inputs, strict=False))  # keeps each tensor, and so its id
        for node in steps[len(values) :]:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = self._step(node, *args, **kwargs)
        results = [values[node] for node in output.args[0]]
        for result in results:
            self._note_result(result)
        return results

    def _step(self, node: Node, /, *args: Any, **kwargs: Any) -> Any:
        if op := nodes.fused_op(node):
            return self._launch(op, *args, **kwargs)
        target: Any = node.target
        result = (getattr(type(args[0]), target) if type(target) is str else target)(
            *args, **kwargs
        )
        if target is allocate:
            self._note_root(result[0])
            self._note_views(result[1:], result[0])
        elif isinstance(args[0], torch.Tensor) and not _is_constant(result):
            self._note_views(result if isinstance(result, tuple | list) else [result], args[0])
        return result

    def _launch(
        self, op: Op, tensors: Tensors, scalars: Scalars, out: torch.Tensor | None = None
    ) -> Any:
        plan = dispatch.choose(op, tensors, scalars, out)
        result = dispatch.follow(plan, op, tensors, scalars, out)
        self.is_final &= plan.final
        if not (self.recording and plan.runner and plan.runner.direct):
            self.recording = None
            return result
        outs = result if op.results > 1 else (result,)
        for new in outs if out is None else ():
            self._note_root(new)
        given, numbers = plan.runner.arguments(tensors, scalars)
        pointers = [self._pointer(each, outs) for each in outs]
        pointers += [self._pointer(each, tensors) for each in given]
        if self.recording:
            self.recording.launches.append((plan.runner.direct, pointers, numbers))
            self.recording.entries.append(ledger.entry(op.name, plan.decision))
        return result

    def _pointer(self, given: torch.Tensor, operands: Tensors) -> tuple[int, int]:
        """Where a kernel's argument points. It is an operand, unless eager has computed it."""
        if not given.numel():
            return _NULL
        sharing = [each for each in operands if each is given] or [
            each for each in operands if nodes.is_alias(each, given)
        ]
        roots = {self._root_of[id(each)] for each in sharing}
        if len(roots) != 1:
            self.recording = None
            return _NULL
        [root] = roots
        return root, _address(given) - _address(self._roots[root])

    def _note_root(self, new: torch.Tensor) -> None:
        self._root_of[id(new)] = len(self._roots)
        self._roots.append(new)
        if self.recording:
            layout = tuple(new.shape), new.stride(), new.dtype, new.device
            self.recording.allocators.append(compat.allocator(*layout))

    def _note_views(self, views: Sequence[torch.Tensor], base: torch.Tensor) -> None:
        if self.recording and all(v.numel() and nodes.is_alias(v, base) for v in views):
            self._root_of.update(dict.fromkeys(map(id, views), self._root_of[id(base)]))
        else:
            self.recording = None

    def _note_result(self, result: Any) -> None:
        if self.recording and _is_constant(result):
            self.recording.results.append((None, result))
        elif self.recording and isinstance(result, torch.Tensor):
            root = self._root_of[id(result)]
            skip = result.storage_offset() - self._roots[root].storage_offset()
            geometry = tuple(result.shape), result.stride(), skip
            self.recording.results.append((root, () if result is self._roots[root] else geometry))
        else:
            self.recording = None
