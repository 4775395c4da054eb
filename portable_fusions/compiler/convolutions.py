"""Hands eager's convolutions their operands in a form that is faster, and delays their biases.

The library behind them copies a channels-first tensor on each call, and its result too. Given
channels-last it copies nothing, and ours join the kernels around it. Weights are copied on each
call as well, so no copy can go stale.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from portable_fusions import layout
from portable_fusions.compiler.editing import Editor
from portable_fusions.compiler.lowering import LOWERINGS
from portable_fusions.compiler.program import Program, Ref, Result, Step
from portable_fusions.spec import DTYPES, Shape, View

FEWEST_RESULTS = 2**16  # with fewer, a copy costs little and a probe sees little
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

_ops = torch.ops.aten


class Form(NamedTuple):
    """Eager's convolution of ``x``, and a channels-last one that may stand for it.

    That does not read the ``zeros`` at the two ends of each of x's spatial axes. If it ``is_flat``,
    one frame is left, and it is a 2D convolution with one of the weight's frames. The other zeros
    become its own padding. ``copies`` says whether x's copy, and the result's, join no kernel.
    If it ``is_deep``, a 2D convolution is run as a 3D one, for which the library has other kernels.
    """

    x: View
    weight: View
    result: View
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    zeros: tuple[tuple[int, int], ...]
    is_flat: bool
    copies: tuple[bool, bool]
    is_deep: bool = False

    @property
    def tap(self) -> int:
        """The weight's frame that a flat one uses."""
        return self.zeros[0][0] + self.padding[0]

    def options(self, *, is_eagers: bool) -> tuple[Any, ...]:
        """ATen's arguments after the bias."""
        axes = [*zip(self.stride, self.padding, self.dilation, strict=True)]
        if not is_eagers:
            axes = [(s, p + zeros[0], d) for (s, p, d), zeros in zip(axes, self.zeros, strict=True)]
            axes = [(1, 0, 1)] * self.is_deep + axes[self.is_flat :]
        return *map(list, zip(*axes, strict=True)), False, [0] * len(axes), self.groups


def channels_last(shape: Shape) -> Shape:
    """Its strides."""
    sample, *spatial, channel = layout.dense((shape[0], *shape[2:], shape[1]), torch.uint8).strides
    return sample, channel, *spatial


def reformed(program: Program, accepts: Callable[[Form, Ref], bool]) -> Program:
    """``accepts`` is also given the weight."""
    if not any(step.name == "convolution" for step in program.steps):
        return program
    editor, flow = Editor(program), _Flow(program)
    for step in program.steps:
        forms = flow.forms(step) if step.name == "convolution" else ()
        chosen = next((each for each in forms if accepts(each[0], step.arguments["weight"])), None)
        if chosen is None:
            editor.steps.append(step)
        else:
            _spell(editor, step, *chosen)
    editor.steps = _with_biases_delayed(editor.steps)
    return editor.program()


def _is_channels_last(ref: Ref) -> bool:
    return ref.lies_as(channels_last(ref.shape))


def _has_one_frame(form: Form) -> bool:
    """Whether one frame of x is not zeros, and meets one of the weight's several."""
    if len(form.zeros) < 3 or any(before != after for before, after in form.zeros[1:]):
        return False
    frames = form.x.shape[2] - sum(form.zeros[0]), form.result.shape[2], form.dilation[0]
    return frames == (1, 1, 1) and form.tap < form.weight.shape[2] and form.weight.shape[2] > 1


class _Flow:
    """Which steps make, read and change each buffer."""

    def __init__(self, program: Program) -> None:
        self._program, steps = program, program.steps
        self._makers = {ref.buffer: i for i, step in enumerate(steps) for ref in step.made if ref}
        self._changed = {ref.buffer: i for i, step in enumerate(steps) for ref in step.written}
        returned = [each.ref for each in program.results if isinstance(each, Result)]
        self._reads = Counter(
            x.buffer for x in (*returned, *(x for s in steps for x in s.operands))
        )
        self._first_readers = {x.buffer: s.name for s in reversed(steps) for x in s.operands}

    def forms(self, step: Step) -> Iterator[tuple[Form, Step | None]]:
        """The boldest first, each with the padding step that it takes in."""
        given, y = step.arguments, step.result
        x, weight = given["input"], given["weight"]
        if len(y.shape) not in FORMATS or given["transposed"] or given["bias"]:
            return
        is_usual = self._is_plain(x) and self._is_plain(weight) and y.dtype in DTYPES
        if y.count < FEWEST_RESULTS or not (is_usual and (y.is_contiguous or _is_channels_last(y))):
            return
        plain, pad = self._plain_form(step), self._maker(x)
        zeros = self._zeros(pad, x) if pad else None
        flat = plain._replace(zeros=zeros or plain.zeros, is_flat=True)
        found = []
        if _has_one_frame(flat) and weight.is_contiguous:
            found.append((flat, pad if zeros else None))
        if zeros and any(map(min, zeros)):
            found.append((plain._replace(zeros=tuple((min(z), min(z)) for z in zeros)), pad))
        if not (_is_channels_last(x) and _is_channels_last(weight)):
            found.append((plain, None))
        for form, taken in found:
            yield form, taken
            if (form.is_flat or len(y.shape) == 4) and weight.count > math.prod(weight.shape[:2]):
                yield form._replace(is_deep=True), taken

    def _maker(self, ref: Ref) -> Step | None:
        return self._program.steps[self._makers[ref.buffer]] if ref.buffer in self._makers else None

    def _plain_form(self, step: Step) -> Form:
        given, y = step.arguments, step.result
        x, axes = given["input"], len(y.shape) - 2
        maker = self._maker(x)
        is_computed = bool(maker and maker.name in LOWERINGS) or x.buffer in self._changed
        copies = (
            not (_is_channels_last(x) or (is_computed and self._reads[x.buffer] == 1)),
            not (_is_channels_last(y) or self._first_readers.get(y.buffer) in LOWERINGS),
        )
        views: list[Any] = [View(t.shape, t.strides, t.dtype) for t in (x, given["weight"], y)]
        lists = (given[key] for key in ("stride", "padding", "dilation"))
        options = [tuple(each) * (axes // len(each)) for each in lists]
        return Form._make(
            [*views, *options, given["groups"], ((0, 0),) * axes, False, copies, False]
        )

    def _is_plain(self, ref: Ref) -> bool:
        """The library's choice depends on an alignment too, and a probe has the best."""
        alignment = self._program.alignment(ref.buffer, ref.offset, ref.dtype)
        overlaps = layout.may_overlap_itself(ref.shape, ref.strides)
        return ref.count > 0 and alignment == layout.WIDEST_ACCESS and not overlaps

    def _zeros(self, maker: Step, x: Ref) -> tuple[tuple[int, int], ...] | None:
        """If x is padded for one convolution alone."""
        if maker.name != "constant_pad_nd" or maker.result != x or self._reads[x.buffer] > 1:
            return None
        pad, spatial = [*maker.arguments["pad"]], 2 * (len(x.shape) - 2)
        is_changed = self._changed.get(maker.operands[0].buffer, -1) > self._makers[x.buffer]
        if is_changed or repr(float(maker.arguments["value"])) != "0.0" or any(pad[spatial:]):
            return None
        pad = (pad + [0] * spatial)[:spatial]
        is_known = min(pad) >= 0 and maker.operands[0].count
        return tuple(zip(pad[-2::-2], pad[::-2], strict=True)) if is_known else None


def _spell(editor: Editor, step: Step, form: Form, pad: Step | None) -> None:
    x, weight, y = step.arguments["input"], step.arguments["weight"], step.result
    if pad is not None:
        editor.steps.remove(pad)
        x = _padded(editor, pad, form)
    if form.is_flat:
        x = x.selected(2, 0)
    x = _as_channels_last(editor, x)
    weight = _as_channels_last(
        editor, _one_frame(editor, weight, form.tap) if form.is_flat else weight
    )
    if form.is_deep:
        x, weight = map(_with_one_frame, (x, weight))
    shape = (*y.shape[:2], *[1] * form.is_deep, *y.shape[2 + form.is_flat :])
    is_direct = y.strides == channels_last(shape)
    result = y if is_direct else editor.new(shape, y.dtype, channels_last(shape))
    editor.add(step.op, result, x, weight, None, *form.options(is_eagers=False))
    if not is_direct:
        order = torch.contiguous_format if y.is_contiguous else FORMATS[len(y.shape)]
        whole = replace(result, shape=y.shape, strides=channels_last(y.shape))
        editor.add(_ops.clone.default, y, whole, memory_format=order)


def _with_one_frame(ref: Ref) -> Ref:
    shape = *ref.shape[:2], 1, *ref.shape[2:]
    return replace(ref, shape=shape, strides=channels_last(shape))


def _padded(editor: Editor, pad: Step, form: Form) -> Ref:
    """The padding's operand, with those of its zeros that the form still reads."""
    source, taken = pad.operands[0], [each for pair in reversed(form.zeros) for each in pair]
    left = [a - b for a, b in zip(pad.arguments["pad"], taken, strict=False)]
    if not any(left):
        return source
    spatial = (n - sum(each) for n, each in zip(form.x.shape[2:], form.zeros, strict=True))
    shape = *source.shape[:2], *spatial
    strides = None if pad.result.is_contiguous else channels_last(shape)
    return editor.add(pad.op, editor.new(shape, source.dtype, strides), source, left)


def _as_channels_last(editor: Editor, ref: Ref) -> Ref:
    strides = channels_last(ref.shape)
    if _is_channels_last(ref) and editor.is_aligned(ref):
        return replace(ref, strides=strides)
    copy = editor.new(ref.shape, ref.dtype, strides)
    return editor.add(_ops.clone.default, copy, ref, memory_format=FORMATS[len(ref.shape)])


def one_frame(subtract: Callable[[Any, Any], Any], frames: list[Any], tap: int) -> Any:
    """That frame of a weight. It gets a NaN where another frame's product with zero would."""
    frame = frames[tap]
    for other in (*frames[:tap], *frames[tap + 1 :]):
        frame = subtract(frame, subtract(other, other))
    return frame


def _one_frame(editor: Editor, weight: Ref, tap: int) -> Ref:
    def subtract(a: Ref, b: Ref) -> Ref:
        return editor.add(_ops.sub.Tensor, editor.new(a.shape, a.dtype), a, b)

    return one_frame(subtract, [weight.selected(2, i) for i in range(weight.shape[2])], tap)  # type: ignore[no-any-return]


def _with_biases_delayed(steps: list[Step]) -> list[Step]:
    """A result's copy and its bias wait for its first reader, past any other convolution."""
    order: list[Step] = []
    waiting: list[Step] = []
    fresh: set[int] = set()  # the buffers of the convolution that has just run
    for step in steps:
        touched = {ref.buffer for ref in step.operands}
        is_copy = step.name == "clone" and touched <= fresh
        if is_copy or (step.name == "add" and step.written and step.result.buffer in fresh):
            waiting.append(step)
            fresh = {step.result.buffer} if is_copy else set()
            continue
        written = {ref.buffer for ref in step.written}
        due: list[Step] = []
        for each in reversed(waiting):
            if each.result.buffer in touched or any(x.buffer in written for x in each.operands):
                due.insert(0, each)
                touched |= {ref.buffer for ref in each.operands}
                written |= {ref.buffer for ref in each.written}
        waiting = [each for each in waiting if each not in due]
        order += [*due, step]
        fresh = {step.result.buffer} if step.name == "convolution" else set()
    return order + waiting
