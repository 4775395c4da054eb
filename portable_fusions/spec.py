"""The frozen records that the layers pass to each other, and the library's errors."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HALF_DTYPES = DTYPES[:2]
MOST_DECODED_ROWS = 16  # that a kernel multiplies by a weight itself
PLAIN = (torch.Tensor, torch.nn.Parameter)

Shape = tuple[int, ...]
Tensors = tuple[torch.Tensor, ...]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def first_line(error: BaseException) -> str:
    """As much of another library's error as fits in a reason."""
    return str(error).strip().partition("\n")[0]


class FallbackError(RuntimeError):
    """Raised under ``mode(strict=True)`` by a call that would run eager."""


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. Also a RuntimeError, which is what eager raises for one."""


class Unsupported(Exception):
    """A kernel cannot take this call. The message is the reason, worded for the user."""


class ToolchainError(Exception):
    """No kernel can be built for this device on this machine. The message names the remedy."""


@dataclass(frozen=True)
class Decision:
    """What runs a call: ``kernel`` is a kernel's name, or None for eager, and ``reason`` is why.

    ``error`` is None where the bits are eager's. For an approximate kernel it is the relative
    error that was measured against fp64. ``source`` is the Triton that runs, or None for eager.
    """

    kernel: str | None
    reason: str
    error: float | None = None
    source: str | None = field(default=None, repr=False, compare=False)


class View(NamedTuple):
    """A tensor without its data. ``alignment`` is its first element's, in bytes, up to 16."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    alignment: int = 16


class Pointer(NamedTuple):
    """A kernel's argument: so many bytes into a buffer, such as a call's tensor or a table."""

    buffer: Hashable
    offset: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Launch:
    """One start of a kernel, which takes ``*pointers, *numbers, *constants``.

    ``source`` is a Triton function, or the text of one. The compiled code depends on that, the
    pointers' dtypes, ``constants`` and ``options`` alone.
    """

    source: Any
    programs: int
    pointers: tuple[Pointer, ...]
    numbers: tuple[float, ...]
    options: Mapping[str, Any]
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def binary(self) -> Hashable:
        """Equal for launches of the same compiled code."""
        source = self.source if isinstance(self.source, str) else id(self.source)
        dtypes = tuple(pointer.dtype for pointer in self.pointers)
        return source, dtypes, *self.constants.values(), *self.options.items()


@dataclass(frozen=True)
class Call:
    """All that a hand-written kernel needs to know to plan a call: no tensors, no data.

    Its tensors are numbered from the inputs on. ``slices`` is, for each result of a matrix product,
    the number of parts of K to sum apart. A probe names the call that it ``stands_for``.
    """

    inputs: tuple[View, ...]
    outs: tuple[View, ...]
    slices: tuple[int, ...] = ()
    stands_for: Call | None = None

    def pointers(self) -> tuple[Pointer, ...]:
        """To the results, and then to the inputs."""
        views = [*enumerate(self.outs, len(self.inputs)), *enumerate(self.inputs)]
        return tuple(Pointer(number, 0, view.dtype) for number, view in views)


def as_int32(*numbers: int) -> tuple[int, ...]:
    """Counts and strides travel as 32 bits; the offsets made from them have 64."""
    if max(numbers) >= 2**31:
        raise Unsupported("a count or a stride needs more than 31 bits")
    return numbers
