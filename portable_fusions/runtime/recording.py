"""Runs a function once to learn what eager makes of it. The run leaves no trace.

So dtypes, strides and errors all come from eager itself. Only while a graph is being captured,
which would keep the run's kernels, do they come from torch's meta device.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from portable_fusions import device, layout
from portable_fusions.compat import aten
from portable_fusions.compiler.lowering import GATHERS, PRODUCTS, indices_in
from portable_fusions.compiler.program import Buffer, Program, Ref, Result, Step, mapped, refs_in
from portable_fusions.device import Device
from portable_fusions.runtime import opening
from portable_fusions.spec import Tensors, Unsupported
from portable_fusions.verify import stock
from portable_fusions.verify.gate import CAPTURING, Deferred

_INDICES = "index", "indices"


def record(
    function: Callable[..., Any], tensors: Tensors, others: Sequence[Any], where: torch.device
) -> Program:
    """Raises :class:`Unsupported`, or what the function does."""
    # In inference mode a listener would hear composite ops whole.
    with torch.inference_mode(False), torch.no_grad():
        inputs = [*map(_twin, tensors)]
        recorder = _Recorder(inputs, device.of(where))
        with recorder:
            returned = function(*inputs, *others)
    is_tuple = isinstance(returned, tuple)
    results = recorder.results(returned if is_tuple else (returned,), inputs)
    return Program(tuple(recorder.buffers), len(inputs), tuple(recorder.steps), results, is_tuple)


def _twin(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, by which its views are told from another input's."""
    storage, geometry = tensor.untyped_storage()[:], (tensor.shape, tensor.stride())
    twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return twin.set_(storage, tensor.storage_offset(), *geometry)  # type: ignore[call-overload,no-any-return]


class _Recorder(aten.Listener):
    def __init__(self, inputs: list[torch.Tensor], where: Device) -> None:
        super().__init__()
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self._inputs, self._where, self._eager = len(inputs), where, stock.eager()
        self._is_captured = where.is_capturing()
        self._starts: dict[Hashable, tuple[int, int]] = {}  # each storage's buffer and first byte
        for tensor in inputs:
            self._add(tensor)

    def _add(self, tensor: torch.Tensor) -> Ref:
        start = int(tensor.storage_offset()) * tensor.element_size()
        self._starts[aten.storage_of(tensor)] = len(self.buffers), start
        shape, strides, dtype, alignment = layout.view_of(tensor)
        whole = Ref(len(self.buffers), shape, strides, 0, dtype)
        self.buffers.append(Buffer(whole, alignment, device.of(tensor.device) is not self._where))
        return whole

    def _ref(self, tensor: torch.Tensor) -> Ref:
        if (found := self._starts.get(aten.storage_of(tensor))) is None:
            raise Unsupported("it uses a tensor that it was not given")
        buffer, start = found
        offset, rest = divmod(
            int(tensor.storage_offset()) * tensor.element_size() - start, tensor.element_size()
        )
        if rest or tensor.dtype.to_real() != self.buffers[buffer].whole.dtype.to_real():
            raise Unsupported("it views a tensor as another dtype")
        if tensor.is_neg() or tensor.is_conj():
            raise Unsupported("a tensor is a lazily negated or conjugated view")
        return Ref(buffer, tuple(tensor.shape), tensor.stride(), offset, tensor.dtype)

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = aten.schema_of(op)
        if self._eager.overridden and (reason := self._eager.foreign_override([schema.name])):
            raise Unsupported(reason)
        if op is torch.ops.aten.fill_.Tensor and aten.storage_of(args[1]) not in self._starts:
            return self.hear(torch.ops.aten.fill_.Scalar, (args[0], args[1].item()), {})
        if (apart := opening.spelled_apart(self, op, args, kwargs)) is not None:
            return apart
        is_product = PRODUCTS.search(schema.name)
        if is_product and self._is_captured:  # its strides are the device's secret
            raise Deferred(CAPTURING)
        given = schema.by_name(args, kwargs)
        written = [given[name] for name in schema.written]
        if written:
            result = self._written(op, given, *written)
        elif self._is_captured:
            result = _without_kernels(op, given)
        else:  # what would have been written to an input has not been, so an index may be wrong
            zeros = {k: mapped(given[k], _zeroed, torch.Tensor) for k in _INDICES if k in given}
            result = op(**given | zeros) if zeros else op(*args, **kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        parts = [each if not is_product or torch.is_tensor(each) else None for each in parts]
        if not all(each is None or isinstance(each, torch.Tensor) for each in parts):
            raise Unsupported("it reads a tensor's value")
        known = {aten.storage_of(each) for each in _tensors_in(given)}
        is_new = [each is not None and aten.storage_of(each) not in known for each in parts]
        if written or any(is_new):
            arguments = {key: mapped(each, self._ref, torch.Tensor) for key, each in given.items()}
            made = tuple(
                self._add(each) if new else None for each, new in zip(parts, is_new, strict=True)
            )
            changed = tuple(refs_in([arguments[name] for name in schema.written]))
            arguments = {
                key: arguments.get(key, schema.defaults.get(key)) for key in schema.parameters
            }
            self.steps.append(
                Step(op, schema.name.removesuffix("_"), arguments, tuple(given), made, changed)
            )
        return result

    def _written(self, op: Any, given: dict[str, Any], target: Any, *more: Any) -> torch.Tensor:
        """An input is left as it is: a scratch tensor shows the op's errors as well."""
        if more or target is not given.get("self") or not isinstance(target, torch.Tensor):
            raise Unsupported("an op is given out=")
        for each in _tensors_in(given):
            is_shared = aten.storage_of(each) == aten.storage_of(target)
            if is_shared and self._ref(each) != self._ref(target) and layout.overlap(each, target):
                raise Unsupported("an op's operand overlaps its result")
        if self._ref(target).buffer < self._inputs:
            given = {**given, "self": target.new_empty(target.shape)}
        op(**_on_meta(given) if self._is_captured else given)
        return target

    def results(self, returned: Sequence[Any], inputs: list[torch.Tensor]) -> tuple[Any, ...]:
        wholes = dict(enumerate(inputs))
        found: dict[int, Any] = {}  # one object that is returned twice is one result
        for each in returned:
            if isinstance(each, torch.Tensor):
                ref = self._ref(each)
                is_whole = (
                    ref == self.buffers[ref.buffer].whole
                    and wholes.setdefault(ref.buffer, each) is each
                )
                found.setdefault(id(each), Result(ref, is_whole))
            elif not (each is None or type(each) in (int, float, bool, torch.Size)):
                raise Unsupported(f"it returns a {type(each).__name__}")
        return tuple(found.get(id(each), each) for each in returned)


class BoundsCheck(aten.Listener):
    """Raises for an index that is out of range, where a GPU would lose its context."""

    def hear(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = aten.schema_of(op)
        if schema.name in GATHERS:
            given = schema.by_name(args, kwargs)
            for axis, index in indices_in(given):
                bound = torch.atleast_1d(given[schema.parameters[0]]).shape[axis]
                least = -bound if schema.name == "index" else 0
                if ((index < least) | (index >= bound)).any():
                    raise Deferred("only a call whose indices are in range can verify its kernel")
        return op(*args, **kwargs)


def _zeroed(index: torch.Tensor) -> torch.Tensor:
    """With its strides, which can decide the result's."""
    if index.dtype in (torch.bool, torch.uint8):
        raise Unsupported("a mask's values decide a shape")
    zeros = index.new_zeros(layout.extent(index.shape, index.stride()))
    return zeros.as_strided(index.shape, index.stride())


def _on_meta(arguments: dict[str, Any]) -> dict[str, Any]:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return _like(tensor, "meta")

    found = {key: mapped(each, moved, torch.Tensor) for key, each in arguments.items()}
    return found | {"device": "meta"} if arguments.get("device") else found


def _like(tensor: torch.Tensor, where: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=where)


def _without_kernels(op: Any, given: dict[str, Any]) -> Any:
    """Its result, with no values in any new memory."""
    on_meta = _on_meta(given)
    result = op(**on_meta)
    known = {aten.storage_of(each) for each in _tensors_in(on_meta)}
    if any(aten.storage_of(each) in known for each in _tensors_in({"result": result})):
        return op(**given)  # it only takes views
    homes = [each.device for each in _tensors_in(given)]
    where = given.get("device") or max(homes, key=lambda each: each.type != "cpu")
    return mapped(result, lambda tensor: _like(tensor, where), torch.Tensor)


def _tensors_in(arguments: dict[str, Any]) -> list[torch.Tensor]:
    values = (each if isinstance(each, tuple | list) else [each] for each in arguments.values())
    return [each for several in values for each in several if isinstance(each, torch.Tensor)]
