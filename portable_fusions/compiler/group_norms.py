"""Spells a GroupNorm as its statistics, and then pointwise steps that join the next kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.compiler import kernel
from portable_fusions.compiler.choosing import Choices
from portable_fusions.compiler.editing import Editor
from portable_fusions.compiler.program import Program, Ref, Step
from portable_fusions.compiler.writing import triton_type
from portable_fusions.kernels.orders import GroupOrder
from portable_fusions.kernels.tuning import Tuning
from portable_fusions.spec import DTYPES, Launch, Pointer, Shape, Unsupported, as_int32

NAME, STATISTICS = "native_group_norm", "group_statistics"
KERNELS = "group_norm_threads", "group_norm_merge"

_ANY = GroupOrder((), 0, rounds_statistics=False)  # until one is chosen
_VALUES_TO_MERGE = 12  # two states, and those of an exact division
_ops = torch.ops.aten


class GroupNorm(NamedTuple):
    """A call, in one order. A group has ``channels`` of ``positions`` each.

    ``strides`` are the input's, with its ``shape``.
    """

    order: GroupOrder
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    per_sample: int  # groups
    eps: float
    has_weight: bool
    has_bias: bool

    @property
    def groups(self) -> int:
        return self.shape[0] * self.per_sample

    @property
    def channels(self) -> int:
        return self.shape[1] // self.per_sample

    @property
    def positions(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def length(self) -> int:
        return self.channels * self.positions

    @property
    def block(self) -> tuple[int, int]:
        return self.order.block_for(self.groups, self.length)

    @property
    def has_factors(self) -> bool:
        """Whether eager folds the weights into a scale and a shift."""
        return (self.has_weight or self.has_bias) and self.positions > 1

    @property
    def rounded_eps(self) -> float:
        return torch.tensor(self.eps, dtype=self.dtype, device="cpu").item()

    @property
    def scratch(self) -> tuple[Shape, Shape, Shape]:
        """Of fp32: each thread's state, each channel's factors, each group's mean and rstd."""
        return (2, self.groups, self.block[0]), (2, *self.shape[:2], 1), (2, self.groups)


def launches(
    norm: GroupNorm, tuning: Tuning, places: Sequence[tuple[Hashable, int]]
) -> list[Launch]:
    """``places`` are the buffers and offsets of input, weight and bias, and of the scratch."""
    dtypes = *[norm.dtype] * 3, *[torch.float32] * 3
    x, weight, bias, states, factors, statistics = (
        Pointer(buffer, offset * dtype.itemsize, dtype)
        for (buffer, offset), dtype in zip(places, dtypes, strict=True)
    )
    (threads, vector), order, groups = norm.block, norm.order, norm.groups
    total, count, length = groups * threads, groups * norm.channels, norm.length
    as_int32(2 * total, 2 * count, length + 2 * threads * tuning.ahead)
    run = (
        f"index = vectors({tuning.block}, program)",
        f"run_threads(states, x, index, total, length, {threads}, {vector}, {tuning.ahead})",
    )
    flags = norm.has_weight and norm.has_factors, norm.has_bias and norm.has_factors
    rounded_to = triton_type(norm.dtype if order.rounds_statistics else torch.float32)
    merge = (
        f"group = rows({tuning.rows}, program, groups).to(tl.int32)[:, None]",
        "mean, rstd = merge_threads(",
        f"    states, group, groups, length, eps, {threads}, {vector},",
        f"    {order.lanes}, {order.pairs},",
        ")",
        "tl.store(statistics + group, mean)  # for the gate",
        "tl.store(statistics + groups + group, rstd)",
        "store_factors(",
        "    factors, factors + groups * channels, weight, bias, mean, rstd, group, per_sample,",
        f'    channels, {rounded_to}, "{tuning.guard}", {flags[0]}, {flags[1]},',
        f"    {order.fuses_shift},",
        ")",
    )

    def launch(name: str, lines: Any, programs: int, warps: int, /, **given: Any) -> Launch:
        kinds = {Pointer: "tensor", int: "int32", float: "float32"}
        signature = tuple((key, kinds[type(value)]) for key, value in given.items())
        pointers = tuple(each for each in given.values() if isinstance(each, Pointer))
        numbers, source = (*given.values(),)[len(pointers) :], kernel.source(name, signature, lines)
        return Launch(source, programs, pointers, numbers, tuning.options(warps))

    programs, warps = -(-total // tuning.block), tuning.block // tuning.lanes
    first = launch(KERNELS[0], run, programs, warps, states=states, x=x, total=total, length=length)
    warps = tuning.warps_for(_VALUES_TO_MERGE * threads * tuning.rows, tuning.warps)
    second = launch(
        KERNELS[1], merge, -(-groups // tuning.rows), warps,
        statistics=statistics, factors=factors, states=states, weight=weight, bias=bias,
        groups=groups, per_sample=norm.per_sample, channels=norm.channels, length=length,
        eps=norm.rounded_eps,
    )  # fmt: skip
    return [first, second]


def launches_of(step: Step, tuning: Tuning) -> list[Launch]:
    """Of a step named ``STATISTICS``, in their order."""
    refs = *(step.arguments[key] for key in ("input", "weight", "bias")), *step.arguments["scratch"]
    places = [(each.buffer, each.offset) if each else (None, 0) for each in refs]
    return launches(step.arguments["norm"], tuning, places)


def normalized(norm: GroupNorm, do: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """In fp32, by ``do(op, *operands)``. All operands broadcast to [sample, channel, position]."""
    scale, shift, weight, bias = rest
    if norm.has_factors:
        return do(_ops.addcmul.default, shift, x, scale)
    factors = do(_ops.sub.Tensor, x, shift), scale
    if norm.has_weight:
        factors = do(_ops.mul.Tensor, *factors), weight
    return (
        do(_ops.addcmul.default, bias, *factors) if norm.has_bias else do(_ops.mul.Tensor, *factors)
    )


Admit = Callable[[GroupNorm], GroupNorm]


def spelled_out(program: Program, choices: Choices, admit: Admit) -> Program:
    """``admit`` returns a call in an order that may be used, or raises :class:`Unsupported`."""
    editor = Editor(program)
    for step in program.steps:
        if step.name != NAME:
            editor.steps.append(step)
            continue
        try:
            _spell(editor, step, _chosen(program, step, choices, admit))
        except Unsupported as refusal:
            editor.steps.append(replace(step, refusal=str(refusal)))
    return editor.program()


def _chosen(program: Program, step: Step, choices: Choices, admit: Admit) -> GroupNorm:
    given, (x, *weights) = step.arguments, step.operands
    if reason := choices.objection(NAME, None):
        raise Unsupported(reason)
    if x.dtype not in DTYPES or any(each.dtype != x.dtype for each in weights):
        raise Unsupported("no kernel for these dtypes")
    if any(program.buffers[each.buffer].is_elsewhere for each in step.operands):
        raise Unsupported("the tensors are on different devices")
    if any(ref and ref.buffer in program.last_uses for ref in step.made[1:]):
        raise Unsupported("its statistics are used")
    if not x.count or x.shape[:2] != (given["N"], given["C"]):
        raise Unsupported("no kernel for these arguments")
    if not all(each.is_contiguous for each in (step.result, *weights)):
        raise Unsupported("its result or a weight is not contiguous")
    has = (given[key] is not None for key in ("weight", "bias"))
    norm = admit(GroupNorm(_ANY, x.shape, x.strides, x.dtype, given["group"], given["eps"], *has))
    if program.alignment(x.buffer, x.offset, x.dtype) < norm.block[1] * x.dtype.itemsize:
        raise Unsupported("a tensor is not aligned to a pair of elements")
    return norm


def _spell(editor: Editor, step: Step, norm: GroupNorm) -> None:
    x, y, weights = (
        step.operands[0],
        step.result,
        {k: step.arguments[k] for k in ("weight", "bias")},
    )
    if not x.is_contiguous:
        dense = editor.new(x.shape, x.dtype)
        x = editor.add(_ops.clone.default, dense, x, memory_format=torch.contiguous_format)
    whole, scratch = editor.new((sum(map(math.prod, norm.scratch)),), torch.float32), list[Ref]()
    for shape in norm.scratch:
        start, strides = sum(each.count for each in scratch), layout.dense(shape, x.dtype).strides
        scratch.append(Ref(whole.buffer, shape, strides, start, whole.dtype))
    given = {"input": x, **weights, "norm": norm, "scratch": scratch}
    editor.steps.append(Step(None, STATISTICS, given, (), (whole,), ()))
    shape = *x.shape[:2], norm.positions

    def do(op: Any, *operands: Ref) -> Ref:
        return editor.add(op, editor.new(shape, torch.float32), *operands)

    flat = replace(x, shape=shape, strides=layout.dense(shape, x.dtype).strides)
    columns = (w and replace(w, shape=(shape[1], 1), strides=(1, 1)) for w in weights.values())
    result = normalized(norm, do, flat, *(scratch[1].selected(0, i) for i in (0, 1)), *columns)
    editor.add(
        _ops._to_copy.default, y, replace(result, shape=y.shape, strides=y.strides), dtype=y.dtype
    )
