"""The ops that only move elements, each as the copies that it comes to: a target and a source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from portable_fusions.compiler.program import Ref, Step
from portable_fusions.spec import Shape, Unsupported

Copies = Iterator[tuple[Ref, Ref]]

_MOST_PARTS = 27


def _cat(step: Step) -> Copies:
    whole, start = step.result, 0
    axis = step.arguments["dim"] % len(whole.shape)
    for part in step.arguments["tensors"]:
        if step.name == "stack":
            yield whole.selected(axis, start), part
            start += 1
        elif part.count:
            yield whole.narrowed(axis, start, part.shape[axis]), part
            start += part.shape[axis]


def _pads(step: Step) -> Iterator[tuple[int, int, int]]:
    """Each axis, and the elements before and after it."""
    pad = step.arguments.get("pad") or step.arguments.get("padding") or ()
    for position, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        yield len(step.result.shape) - 1 - position, before, after


def inside_of_padding(step: Step) -> Copies:
    inside, source = step.result, step.operands[0]
    for axis, before, after in _pads(step):
        length = max(0, source.shape[axis] + min(before, 0) + min(after, 0))
        source = source.narrowed(axis, max(-before, 0), length)
        inside = inside.narrowed(axis, max(before, 0), length)
    if inside.count:
        yield inside, source


def _pad_with_itself(step: Step) -> Copies:
    """No stride is negative, so a reflection is copied one slice at a time."""
    parts = [(step.result, step.operands[0])]
    for axis, before, after in _pads(step):
        size = step.operands[0].shape[axis]
        if min(before, after) < 0:
            raise Unsupported("its padding is negative: slice the tensor instead")
        runs = [(before, size, 0, size)]  # starts and lengths, of the target and of the source
        if step.name.startswith("reflection"):
            runs += [(at, 1, before - at, 1) for at in range(before)]
            runs += [(before + size + at, 1, size - 2 - at, 1) for at in range(after)]
        else:
            runs += [x for x in ((0, before, 0, 1), (before + size, after, size - 1, 1)) if x[1]]
        if len(parts) * len(runs) > _MOST_PARTS:
            raise Unsupported("eager needs fewer launches")
        parts = [
            (to.narrowed(axis, *x[:2]), of.narrowed(axis, *x[2:])) for to, of in parts for x in runs
        ]
    yield from parts


def _cut(ref: Ref, *sizes: Shape) -> Ref:
    """With each of its axes as several, of these sizes."""
    axes = [
        (size, stride * math.prod(each[i + 1 :]))
        for each, stride in zip(sizes, ref.strides, strict=True)
        for i, size in enumerate(each)
    ]
    return replace(ref, shape=tuple(n for n, _ in axes), strides=tuple(s for _, s in axes))


def _repeat(step: Step) -> Copies:
    """Each axis becomes two: the copies, and the elements of one."""
    whole, source = step.result, step.operands[0]
    source = source.expanded((1,) * (len(whole.shape) - len(source.shape)) + source.shape)
    sizes = zip(step.arguments["repeats"], source.shape, strict=True)
    yield _cut(whole, *sizes), _cut(source, *((1, size) for size in source.shape))


def _enlarge(step: Step) -> Copies:
    """Eager finds an element's source in fp32, which is exact for such factors and sizes."""
    whole, source = step.result, step.operands[0]
    factors = [large / small for large, small in zip(whole.shape, source.shape, strict=True)]
    scales = (value for key, value in step.arguments.items() if key.startswith("scales"))
    is_exact = all(scale in (None, own) for scale, own in zip(scales, factors[2:], strict=True))
    if (
        not is_exact
        or max(whole.shape[2:]) > 2**22
        or any(x < 1 or math.frexp(x)[0] != 0.5 for x in factors)
    ):
        raise Unsupported("its factor is not a power of two")
    sizes = zip(source.shape, map(int, factors), strict=True)
    yield _cut(whole, *sizes), _cut(source, *((size, 1) for size in source.shape))


def _shuffle(step: Step) -> Copies:
    is_up = step.name == "pixel_shuffle"
    factor = step.arguments["upscale_factor" if is_up else "downscale_factor"]
    wide, deep = (step.result, step.operands[0])[:: 1 if is_up else -1]
    *outer, _, height, width = ((size,) for size in deep.shape)
    deep = _cut(deep, *outer, (wide.shape[-3], factor, factor), height, width)
    wide = _cut(wide, *outer, wide.shape[-3:-2], (*height, factor), (*width, factor))
    *strides, down, across, row, column = deep.strides
    deep = replace(deep, shape=wide.shape, strides=(*strides, row, down, column, across))
    yield (wide, deep) if is_up else (deep, wide)


def _roll(step: Step) -> Copies:
    given, parts = step.arguments, [(step.result, step.operands[0])]
    if not given["dims"] or not step.result.shape:
        raise Unsupported("it rolls a flattened tensor: name the axes")
    axes = [axis % len(step.result.shape) for axis in given["dims"]]
    for axis in set(axes):
        size = step.result.shape[axis]
        shift = sum(n for n, its in zip(given["shifts"], axes, strict=True) if its == axis) % size
        parts = [
            (target.narrowed(axis, to, length), source.narrowed(axis, start, length))
            for target, source in parts
            for to, start, length in ((shift, 0, size - shift), (0, size - shift, shift))
            if length
        ]
    yield from parts


_RANKS = "1d", "2d", "3d"
BY_NAME: dict[str, Callable[[Step], Copies]] = {
    **dict.fromkeys(("cat", "stack"), _cat),
    **{
        f"{kind}_pad{n}": _pad_with_itself for kind in ("reflection", "replication") for n in _RANKS
    },
    **{
        kind + n: _enlarge
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for n in _RANKS
    },
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), _shuffle),
    "repeat": _repeat,
    "roll": _roll,
}
