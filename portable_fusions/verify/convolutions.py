"""The gates for another form of a convolution: its bits, and its speed.

The library chooses its kernel by the shapes, the layout and its settings, and does not say how
that sums. So each form is tried at its own size, and a difference is no fault.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable

import torch

from portable_fusions import device, layout
from portable_fusions.compat import aten
from portable_fusions.compiler.convolutions import FORMATS, Form, channels_last, one_frame
from portable_fusions.device import Device
from portable_fusions.spec import Unsupported, View, first_line
from portable_fusions.verify import bits, gate, timing

Fill = Callable[[torch.Tensor, torch.Tensor], None]


def question(form: Form) -> Hashable:
    return form, repr(aten.backend_settings())


def admit(where: Device, form: Form) -> int:
    """The number of values compared. Raises as ``gate.admit`` does."""
    name = f"a channels-last convolution of {[*form.x.shape]} by {[*form.weight.shape]}"
    return gate.admit(where, question(form), name, functools.partial(_examine, where, form))


def _inside(form: Form, x: torch.Tensor) -> torch.Tensor:
    for axis, (before, after) in enumerate(form.zeros, 2):
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x


def _mirror(values: torch.Tensor, sign: int, axes: list[int]) -> None:
    """The second half of its channels is the first, flipped along these axes."""
    count, half = values.shape[axes[0]], values.shape[axes[0]] // 2
    values.narrow(axes[0], count - half, half).copy_(
        values.narrow(axes[0], 0, half).flip(axes)
    ).mul_(sign)
    values.narrow(axes[0], half, count % 2).mul_(sign > 0)


def _across_channels(x: torch.Tensor, weight: torch.Tensor) -> None:
    """Each product has its negative far away, so a sum holds only the roundings made on the way."""
    _mirror(x.unflatten(1, (-1, weight.shape[1])), 1, [2])
    _mirror(weight, -1, [1])


def _across_taps(x: torch.Tensor, weight: torch.Tensor) -> None:
    """The same where one step of the sum takes all channels."""
    x.copy_(x[..., :1, :1].clone())
    weight.sub_(weight.flip(-1, -2))


def _with_edges(x: torch.Tensor, weight: torch.Tensor) -> None:
    """Products of zero with a negative number, and values that spread."""
    x[..., :4, :].zero_()
    x[(-1,) * x.ndim], x[(0, 0, *[-1] * (x.ndim - 3), 0)] = math.nan, math.inf
    weight[-1].abs_().neg_()


def _infinite(frame: int, x: torch.Tensor, weight: torch.Tensor) -> None:
    """Its products with the padding are NaN, unless the library skips them."""
    weight[(0, 0, frame, *[0] * (weight.ndim - 3))] = math.inf


def _examine(where: Device, form: Form) -> int:
    generator = torch.Generator(where.handle).manual_seed(0)

    def empty(view: View) -> torch.Tensor:
        count = layout.extent(view.shape, view.strides)
        return torch.zeros(count, dtype=view.dtype, device=where.handle).as_strided(*view[:2])

    def reformed(values: torch.Tensor) -> torch.Tensor:
        values = values.unsqueeze(2) if form.is_deep else values
        return values.clone(memory_format=FORMATS[values.ndim])

    def convolve(x: torch.Tensor, weight: torch.Tensor, *, is_eagers: bool) -> torch.Tensor:
        with aten.below_autocast():
            return torch.convolution(x, weight, None, *form.options(is_eagers=is_eagers))

    x, weight, compared = empty(form.x), empty(form.weight), 0
    inside, depth = _inside(form, x), math.prod(weight.shape[1:])
    fills: dict[Fill | None, float] = {
        _across_channels: 100,
        _across_taps: 100,
        _with_edges: 1,
        **{functools.partial(_infinite, frame): 1 for frame in {0, form.tap * form.is_flat}},
        None: 1,
    }
    for fill, scale in fills.items():
        inside.normal_(0, scale * depth**-0.25, generator=generator)
        weight.normal_(0, scale * depth**-0.25, generator=generator)
        if fill:
            fill(inside, weight)
        expected = convolve(x, weight, is_eagers=True)
        frame = one_frame(torch.sub, [*weight.unbind(2)], form.tap) if form.is_flat else weight
        operands = reformed(inside[:, :, 0] if form.is_flat else inside), reformed(frame)
        try:
            ours = convolve(*operands, is_eagers=False)
        except RuntimeError as error:
            raise (
                error if device.is_out_of_memory(error) else Unsupported(first_line(error))
            ) from None
        if ours.stride() != channels_last(tuple(ours.shape)):
            raise Unsupported("the library does not keep it channels-last")
        if bits.count_differences(ours.view(expected.shape), expected):
            raise Unsupported("the library sums it in another order")
        compared += ours.numel()
        layouts = [(each.shape, each.stride()) for each in operands]
        del ours, expected, operands

    # Values do not matter to the timing, so both contenders read the same memory.
    operands = x.as_strided(*layouts[0]), weight.as_strided(*layouts[1])

    def other() -> None:
        """A dense copy takes about as long as each of the kernels' own."""
        if form.is_flat or not weight.is_contiguous(memory_format=FORMATS[weight.ndim]):
            frame.clone()
        if form.copies[0]:
            operands[0].clone()
        result = convolve(*operands, is_eagers=False)
        if form.copies[1]:
            result.clone()

    speedup = timing.measure_speedup(
        where, lambda: convolve(x, weight, is_eagers=True), other, is_cold=False
    )
    if speedup <= 1:
        raise Unsupported(f"it runs at {speedup:.2f}x eager's speed")
    return compared
