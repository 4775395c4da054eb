"""The frozen records that the layers pass to each other, and the library's errors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HALF_DTYPES = DTYPES[:2]
MOST_DECODED_ROWS = 16  # that a kernel multiplies by a weight itself
PLAIN = (torch.Tensor, torch.nn.Parameter)

Shape = tuple[int, ...]
Tensors = tuple[torch.Tensor, ...]
Scalars = tuple[float, ...]
Arguments = tuple[Tensors, Scalars]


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
    error that was measured against fp64.
    """

    kernel: str | None
    reason: str
    error: float | None = None


class View(NamedTuple):
    """A tensor without its data. ``alignment`` is its first element's, in bytes, up to 16."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    alignment: int = 16


@dataclass(frozen=True)
class Call:
    """All that a kernel needs to know to plan a call: no tensors, no data.

    ``others`` are the results after the first. ``slices`` is, for each result of a matrix product,
    the number of parts of K to sum apart. A probe names the call that it ``stands_for``.
    """

    out: View
    inputs: tuple[View, ...]
    others: tuple[View, ...] = ()
    slices: tuple[int, ...] = ()
    stands_for: Call | None = None

    @property
    def outs(self) -> tuple[View, ...]:
        return self.out, *self.others


@dataclass(frozen=True)
class Launch:
    """How to run one call. The kernel takes ``*outs, *tensors, *scalars, *numbers, *constants``.

    The compiled code depends on the dtypes, ``constants`` and ``options`` alone. Among the
    constants, ``VECTOR`` is the alignment class in elements and ``WIDTH``, if any, the row width.
    ``prepare`` turns the op's tensors and scalars into the kernel's, where they differ. ``facts``
    are what else eager's order of summation depends on, such as the number of rows.
    """

    source: Any
    programs: int
    numbers: tuple[int, ...]
    constants: Mapping[str, Any]
    options: Mapping[str, Any]
    prepare: Callable[[Tensors, Scalars], Arguments] | None = None
    facts: tuple[Hashable, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """One rung of an op's ladder. ``plan`` raises :class:`Unsupported` for a call it cannot take.

    A kernel with a reduction has ``recording``: it varies a launch so that the same code also
    writes the op's fp32 statistics into the given tensor. One that ``multiplies`` matrices takes
    the place of the vendor's BLAS, and must be shown to be the faster too. One that
    ``has_rival`` is followed by another candidate for eager's arithmetic, so it may well differ.
    """

    name: str
    plan: Callable[[Call], Launch]
    recording: Callable[[Launch, torch.Tensor], Launch] | None = None
    dtypes: tuple[torch.dtype, ...] = DTYPES
    multiplies: bool = False
    has_rival: bool = False

    @property
    def rung(self) -> str:
        """Its name, which is ``op[.method][:candidate]``, without the candidate."""
        return self.name.partition(":")[0]


@dataclass(frozen=True)
class Backend:
    """A vendor's registry: each op's kernels, fastest first.

    ``target`` is Triton's name for the device's compiler.
    """

    name: str
    target: str
    ladders: Mapping[str, tuple[Kernel, ...]]

    def ladder(self, op: Op, dtype: torch.dtype) -> list[Kernel]:
        return [kernel for kernel in self.ladders.get(op.name, ()) if dtype in kernel.dtypes]


@dataclass(frozen=True, eq=False)
class Op:
    """An op: its eager expression, and what the gate needs to hold a kernel to it.

    ``eager`` takes the tensors, then the scalars, and ``shape`` the tensors' shapes.
    ``probes(dtype, width)`` yields CPU arguments built to expose a wrong kernel, and
    ``example(make, tokens, width)`` builds a typical call from ``make(*shape)``.

    Operands have the first one's dtype, unless ``own_dtypes`` lists others for their position. An
    op with several ``results`` returns a tuple. One that only joins other ops has ``apart``, which
    runs those where it has no kernel itself. Where results differ in shape, ``own_shapes`` gives
    them from the tensors'.

    Where a launch has ``facts``, ``refit(probe, live, *facts)`` cuts or repeats a probe's tensors
    to shapes that eager sums as it does the live ones. Plans of an op that ``uses_blas`` follow
    the BLAS's settings. ``own_shard`` is what a rank must hold whole to need no other's data.
    ``calls`` names its activation, norm or product, for which a user may have another kernel.
    """

    name: str
    eager: Callable[..., Any]
    shape: Callable[..., Shape]
    probes: Callable[[torch.dtype, int | None], Iterator[Arguments]]
    example: Callable[[Callable[..., torch.Tensor], int, int], Arguments]
    statistics: Callable[..., torch.Tensor] | None = None
    autocasts_to_fp32: bool = False
    own_dtypes: Mapping[int, tuple[torch.dtype, ...]] = field(default_factory=dict)
    results: int = 1
    apart: Callable[..., Any] | None = None
    own_shapes: Callable[..., tuple[Shape, ...]] | None = None
    refit: Callable[..., Iterator[Tensors]] | None = None
    uses_blas: bool = False
    own_shard: Literal["elements", "rows"] | None = None
    calls: tuple[str, ...] = ()

    def shapes(self, *operands: Shape) -> tuple[Shape, ...]:
        """Each result's shape."""
        first = self.shape(*operands)
        return self.own_shapes(*operands) if self.own_shapes else (first,) * self.results

    def takes(self, dtypes: Sequence[torch.dtype]) -> bool:
        """Whether kernels take operands of these dtypes, which the result's may follow."""
        return all(d in self.own_dtypes.get(i, dtypes[:1]) for i, d in enumerate(dtypes))

    def expected(self, tensors: Tensors, scalars: Scalars) -> Tensors:
        """Eager's results, as a tuple even if there is one."""
        result = self.eager(*tensors, *scalars)
        return tuple(result) if self.results > 1 else (result,)
