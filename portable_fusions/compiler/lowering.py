"""Reads one step as writes: which view it fills, and with what function of which other views.

A concatenation, a padding and an in-place op all become such writes. Views need nothing, since
eager has already turned them into strides.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.compiler import moves, primitives, reductions
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.nodes import Gather, Use, names_in
from portable_fusions.compiler.primitives import ALL, FLOATS, INTEGERS, MASKS, Primitive
from portable_fusions.compiler.program import Program, Ref, Step
from portable_fusions.compiler.reductions import Reduction, Rows
from portable_fusions.spec import Shape, Unsupported, dtype_name

COLUMN = -1  # in place of a buffer: an operand whose address is the column of a norm's row
BLANKS = "empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"
GATHERS = "index_select", "embedding", "index", "gather"
PRODUCTS = re.compile("linear|mm|matmul|einsum|conv|attention|attn")  # always eager's
_COPIES = {"_to_copy": "self", "clone": "self", "copy": "src", "lift_fresh_copy": "self"}
_FILLS: dict[str, Any] = {  # each with its value, or the name of that parameter
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    **{"fill": "value", "scalar_tensor": "s"},
}


class Read(NamedTuple):
    """One of a write's views, or with a ``width`` the rows that start there, a ``stride`` apart."""

    view: int
    width: int = 0
    stride: int = 0


class Call(NamedTuple):
    use: Use
    inputs: tuple[Formula, ...]


class Column(NamedTuple):
    """Of a norm's row."""

    norm: Call
    view: int


class Gathered(NamedTuple):
    view: int
    by: int  # the view with the indices
    gather: Gather
    indices: int  # their number


Formula = Read | Call | Column | Gathered


@dataclass(frozen=True, eq=False)
class Write:
    """Each element of ``target`` gets ``value`` of its ``views``, which have the same shape."""

    step: int
    name: str
    target: Ref
    views: tuple[Ref, ...]
    value: Formula


def writes_of(program: Program, index: int, choices: Choices) -> list[Write]:
    """Raises :class:`Unsupported` for a step that stays eager's."""
    step = program.steps[index]
    if step.name not in LOWERINGS:
        raise Unsupported(step.refusal or "the compiler has no such primitive")
    if reason := choices.objection(step.name, None):
        raise Unsupported(reason)
    if len(step.written) > 1 or (step.written and step.written[0] is not step.operands[0]):
        raise Unsupported("it is given out=")
    for ref in (step.result, *step.operands):
        if program.buffers[ref.buffer].is_elsewhere:
            raise Unsupported("the tensors are on different devices")
        if ref.dtype not in (*ALL, torch.complex64):
            raise Unsupported(f"no kernel for {dtype_name(ref.dtype)}")
        if program.alignment(ref.buffer, ref.offset, ref.dtype) < ref.dtype.itemsize:
            raise Unsupported("a tensor is not aligned to its own dtype")
    if not step.result.count:
        raise Unsupported("the result is empty")
    if layout.may_overlap_itself(step.result.shape, step.result.strides):
        raise Unsupported("it writes to a tensor that may overlap itself")
    return list(LOWERINGS[step.name](_Lowering(program, index, step, choices)))


@dataclass
class _Lowering:
    program: Program
    index: int
    step: Step
    choices: Choices

    def write(self, target: Ref, views: list[Ref], value: Formula, dtype: torch.dtype) -> Write:
        """``value`` has this dtype, and the views are broadcast."""
        if any(each.dtype.is_complex for each in (target, *views)):
            raise Unsupported("of complex numbers, only products and copies are compiled")
        views = [view.expanded(target.shape) for view in views]
        value = self.cast(value, dtype, target.dtype)
        return Write(self.index, self.step.name, target, tuple(views), value)

    def use(self, name: str, row: Primitive, *given: Any) -> Use:
        return self.choices.pointwise(name, self.index, row, *given)

    def cast(self, value: Formula, source: torch.dtype, result: torch.dtype) -> Formula:
        if source == result:
            return value
        row = primitives.cast(source, result, self.program.dtypes)
        return Call(self.use("to", row, ("self",), {"dtype": result}, source, result), (value,))

    def copied(self, target: Ref, source: Ref) -> Iterator[Write]:
        is_complex = target.dtype.is_complex and source.dtype.is_complex
        for pair in [(target.part(i), source.part(i)) for i in (0, 1) if is_complex] or [
            (target, source)
        ]:
            yield self.write(pair[0], [pair[1]], Read(0), pair[1].dtype)

    def filled(self, target: Ref, value: Any) -> Write:
        dtype = target.dtype
        options = {"value": _checked(value, dtype)}
        use = self.use("full", primitives.CONSTANT, (), options, dtype, dtype)
        return self.write(target, [], Call(use, ()), dtype)

    def copy(self) -> Iterator[Write]:
        return self.copied(self.step.result, self.step.arguments[_COPIES[self.step.name]])

    def fill(self) -> Iterator[Write]:
        value = _FILLS[self.step.name]
        value = self.step.arguments[value] if isinstance(value, str) else value
        if isinstance(value, Ref):
            return self.copied(self.step.result, value)
        return iter([self.filled(self.step.result, value)])

    def move(self) -> Iterator[Write]:
        for target, source in moves.BY_NAME[self.step.name](self.step):
            yield from self.copied(target, source)

    def pad(self) -> Iterator[Write]:
        yield self.filled(self.step.result, self.step.arguments["value"])
        for target, source in moves.inside_of_padding(self.step):
            yield from self.copied(target, source)

    def gather(self) -> Iterator[Write]:
        name, target = self.step.name, self.step.result
        source, [(axis, index), *more] = self.step.operands[0], indices_in(self.step.arguments)
        if more or index.dtype not in (torch.int32, torch.int64):
            raise Unsupported("it has a mask or several tensors for an index: use one of integers")
        if not source.count or not source.shape or (name == "gather" and not index.shape):
            raise Unsupported("it selects from an empty tensor or a scalar")
        axis %= len(source.shape)
        before, after = source.strides[:axis], source.strides[axis + 1 :]
        strides = *before, *[0] * (len(target.shape) - len(source.shape) + 1), *after
        if name != "gather":  # whose indices have the result's shape already
            index = index.expanded(target.shape[axis : len(target.shape) - len(after)])
            shape = *index.shape, *[1] * len(after)
            index = replace(index, shape=shape, strides=index.strides + (0,) * len(after))
        views = [replace(source, shape=target.shape, strides=strides), index]
        gather = Gather(name, source.strides[axis], source.shape[axis])
        moving = (size for size, step in zip(index.shape, index.strides, strict=True) if step)
        yield self.write(target, views, Gathered(0, 1, gather, math.prod(moving)), source.dtype)

    def pointwise(self) -> Iterator[Write]:
        name, given, target = self.step.name, self.step.arguments, self.step.result
        tensors = {key: each for key, each in given.items() if isinstance(each, Ref)}
        if name == "mul" and [each.dtype for each in tensors.values()] == [torch.complex64] * 2:
            yield from self._complex_product(*tensors.values())
            return
        rows = primitives.BY_NAME[name]
        common = torch.bool if rows[0].kind == "logic" else target.dtype
        if rows[0].kind == "compares" or (self.step.written and rows[0].kind != "logic"):
            common = _promoted(tensors, given.get("other"))
        row = next((each for each in rows if common in each.takes and each.fits(given)), None)
        if row is None:
            raise Unsupported(f"no kernel for these arguments in {dtype_name(common)}")
        options = {key: each for key, each in given.items() if key not in tensors}
        for key in {key for each in row.formulas for key in names_in(each)}.intersection(options):
            _checked(options[key], common)
        dtype = torch.bool if row.kind == "compares" else common
        inputs = tuple(
            self.cast(Read(position), ref.dtype, torch.bool if key in MASKS else common)
            for position, (key, ref) in enumerate(tensors.items())
        )
        use = self.use(name, row, tuple(tensors), options, common, dtype)
        yield self.write(target, [*tensors.values()], Call(use, inputs), dtype)

    def _complex_product(self, left: Ref, right: Ref) -> Iterator[Write]:
        parts = [each.part(which) for each in (left, right) for which in (0, 1)]
        for which, row in enumerate(primitives.COMPLEX_PRODUCT):
            use = self.use("mul", row, tuple("abcd"), {}, torch.float32, torch.float32)
            value = Call(use, tuple(map(Read, range(4))))
            yield self.write(self.step.result.part(which), parts, value, torch.float32)

    def reduction(self) -> Iterator[Write]:
        name, given, target = self.step.name, self.step.arguments, self.step.result
        tensors = {key: each for key, each in given.items() if isinstance(each, Ref)}
        x, options = self.step.operands[0], {k: v for k, v in given.items() if k not in tensors}
        row = next((r for r in reductions.BY_NAME[name] if primitives.fits(r.when, given)), None)
        if row is None or not x.shape or not x.count:
            raise Unsupported("no kernel for these arguments")
        if not row.is_norm:
            yield self._sum(row, x, options)
            return
        self._check_norm(x, tensors)
        if options["eps"] is None:
            options["eps"] = torch.finfo(torch.float32).eps
        width, dtypes = x.shape[-1], (x.dtype, target.dtype)
        rows = Rows(x.count // width, width)
        use = self.choices.reduction(name, self.index, row, tuple(tensors), options, dtypes, rows)
        reads = [Read(i, width, each.strides[-1]) for i, each in enumerate(tensors.values())]
        views = [each.narrowed(len(each.shape) - 1, 0, 1) for each in tensors.values()]
        value = Column(Call(use, tuple(reads)), len(views))
        yield self.write(target, [*views, Ref(COLUMN, (width,), (1,), 0, x.dtype)], value, x.dtype)

    def _sum(self, row: Reduction, x: Ref, options: Mapping[str, Any]) -> Write:
        name, target, rank = self.step.name, self.step.result, len(x.shape)
        is_float = x.dtype in FLOATS and target.dtype in (x.dtype, torch.float32)
        if not is_float and (x.dtype in FLOATS or target.dtype not in INTEGERS):
            raise Unsupported(f"no kernel from {dtype_name(x.dtype)} to {dtype_name(target.dtype)}")
        axes = {axis % rank for axis in options.get("dim") or range(rank)}
        keeps = options.get("keepdim")
        strides = (s for axis, s in enumerate(x.strides) if keeps or axis not in axes)
        starts, dtype = replace(x, shape=target.shape, strides=tuple(strides)), target.dtype
        if x.count == target.count:
            if not is_float:
                return self.write(target, [starts], Read(0), x.dtype)
            use = self.use(name, primitives.OF_ONE[row.name], ("self",), {}, dtype, dtype)
            return self.write(
                target, [starts], Call(use, (self.cast(Read(0), x.dtype, dtype),)), dtype
            )
        alignment = self.program.alignment(x.buffer, x.offset, x.dtype)
        rows = reductions.rows_of(x, axes, starts, target, alignment)
        options = {**options, "dim": [-1], "keepdim": True}
        use = self.choices.reduction(
            name, self.index, row, ("self",), options, (x.dtype, dtype), rows
        )
        if use.order and use.order.tree:
            self._check_starts(starts, use.order.tree.vector, starts.strides)
        return self.write(target, [starts], Call(use, (Read(0, rows.width, rows.stride),)), dtype)

    def _check_norm(self, x: Ref, tensors: Mapping[str, Ref]) -> None:
        if len(self.step.arguments["normalized_shape"]) > 1:
            raise Unsupported("it is over several axes")
        if x.dtype not in FLOATS or any(each.dtype != x.dtype for each in tensors.values()):
            raise Unsupported("the tensors have different dtypes")
        if "bias" in tensors and "weight" not in tensors:  # eager then rounds some columns twice
            raise Unsupported("it has a bias and no weight")
        if any(ref and ref.buffer in self.program.last_uses for ref in self.step.made[1:]):
            raise Unsupported("its statistics are used")
        for each in tensors.values():
            self._check_starts(each, 4, ())

    def _check_starts(self, rows: Ref, vector: int, strides: Shape) -> None:
        """Eager adds in another order unless it can read so many elements at a time."""
        alignment = self.program.alignment(rows.buffer, rows.offset, rows.dtype)
        steps = [stride for size, stride in zip(rows.shape, strides, strict=False) if size > 1]
        if math.gcd(vector, alignment // rows.dtype.itemsize, *steps) < vector:
            raise Unsupported(f"a row does not start on a multiple of {vector} elements")


def indices_in(arguments: Mapping[str, Any]) -> list[tuple[int, Any]]:
    """The tensors of indices that one of ``GATHERS`` is given, each with its axis."""
    given = arguments.get("indices", arguments.get("index"))
    if isinstance(given, tuple | list):
        return [(axis, each) for axis, each in enumerate(given) if each is not None]
    return [(arguments.get("dim", 0), given)]


def _checked(number: Any, dtype: torch.dtype) -> Any:
    if not isinstance(number, int | float):
        raise Unsupported(f"a {type(number).__name__} stands where a real number is expected")
    if dtype in INTEGERS and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
        raise Unsupported(f"a number does not fit {dtype_name(dtype)}")
    if dtype in FLOATS and isinstance(number, int) and abs(number) > 2**53:
        raise Unsupported("an integer would be rounded twice on its way to the kernel")
    return number


def _promoted(tensors: Mapping[str, Ref], other: Any) -> torch.dtype:
    """The dtype that eager computes in, where that is not the result's."""

    def greatest(has_axes: bool) -> list[torch.Tensor]:
        dtypes = [
            t.dtype for k, t in tensors.items() if k not in MASKS and bool(t.shape) == has_axes
        ]
        shape = (1,) * has_axes
        dtypes = dtypes and [functools.reduce(torch.promote_types, dtypes)]
        return [torch.empty(shape, dtype=dtype, device="meta") for dtype in dtypes]

    first, *rest = *greatest(True), *greatest(False)
    return torch.result_type(first, other if isinstance(other, int | float) else (*rest, first)[0])


LOWERINGS: dict[str, Callable[[_Lowering], Iterator[Write]]] = {
    **dict.fromkeys(primitives.BY_NAME, _Lowering.pointwise),
    **dict.fromkeys(reductions.BY_NAME, _Lowering.reduction),
    **dict.fromkeys(_COPIES, _Lowering.copy),
    **dict.fromkeys(_FILLS, _Lowering.fill),
    **dict.fromkeys(BLANKS, lambda lowering: iter(())),
    **dict.fromkeys(moves.BY_NAME, _Lowering.move),
    **dict.fromkeys(GATHERS, _Lowering.gather),
    "constant_pad_nd": _Lowering.pad,
}
