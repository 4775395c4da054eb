"""A diffusion model's rotary tables, which its own code makes one axis of position at a time.

That is some sixty tiny launches on every step, and on small images the GPU waits for them. The same
eager kernels make all axes at once in seven, so no Triton kernel has to mirror their fp64 cosine.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from portable_fusions import backends, compat, device
from portable_fusions.verify import bits

NAME = "rotary_tables"
_PROBED_ROWS, _LARGEST_PROBE = 256, 1e7


class Tables(NamedTuple):
    """Cosines and sines for positions ``[tokens, axes]``, with ``widths`` columns for each axis."""

    theta: float
    widths: tuple[int, ...]

    def frequencies(self, width: int, where: torch.device) -> Any:
        exponents = torch.arange(0, width, 2, dtype=torch.float64, device=where) / width
        return 1.0 / self.theta**exponents / 1.0

    def axis_by_axis(self, every_token: Any, ids: Any) -> list[Any]:
        """The expression that a module's code must have. It may index by ``...`` or by ``:``."""
        angles = [
            torch.outer(ids.float()[every_token, axis], self.frequencies(width, ids.device))
            for axis, width in enumerate(self.widths)
        ]

        def table(wave: str) -> Any:
            paired = [
                getattr(each, wave)().repeat_interleave(2, dim=1, output_size=each.shape[1] * 2)
                for each in angles
            ]
            return torch.cat([each.float() for each in paired], dim=-1).to(ids.device)

        return [table("cos"), table("sin")]

    def at_once(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        axes, frequencies = _columns(self, ids.device)
        angles = ids.float().index_select(1, axes) * frequencies
        return angles.cos().float(), angles.sin().float()


@functools.cache  # never freed, since a user's captured graph may read them
def _columns(tables: Tables, where: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The axis and the frequency of each column."""
    axes = [axis for axis, width in enumerate(tables.widths) for _ in range(width)]
    frequencies = torch.cat([tables.frequencies(width, where) for width in tables.widths])
    return torch.tensor(axes, dtype=torch.int64, device=where), frequencies.repeat_interleave(2)


def fused(tables: Tables, note: Callable[[str], None]) -> Callable[..., Any]:
    """A module's ``forward``. On each device it is held to the module's own before it is used.

    ``note`` is told why, whenever the module's own runs. No kernel is ours, so none is counted.
    """
    faults: dict[torch.device, str | None] = {}

    def check(own: Callable[..., Any], ids: torch.Tensor, where: device.Device) -> str | None:
        if ids.device not in faults:
            if where.is_capturing():
                return "not verified before graph capture"
            is_exact = all(_agree(tables.at_once(x), own(x)) for x in (_probe(ids), ids))
            faults[ids.device] = None if is_exact else "other bits than the module's own code"
        return faults[ids.device]

    def forward(module: torch.nn.Module, ids: torch.Tensor) -> Any:
        where, own = device.of(ids.device), functools.partial(type(module).forward, module)
        if reason := _objection(tables, ids, where) or check(own, ids, where):
            note(f"{NAME}: {reason}")
            return own(ids)
        return tables.at_once(ids)

    return forward


def _objection(tables: Tables, ids: torch.Tensor, where: device.Device) -> str | None:
    is_table = ids.layout == torch.strided and not ids.is_nested and ids.ndim == 2
    if not is_table or ids.shape[1] != len(tables.widths) or not ids.numel():
        return "the positions are not a row for each token, with a column for each axis"
    if compat.is_autocasting(ids.device.type):
        return "autocast is on"
    return backends.refusal(where) if where.has_fp64 else "the device has no fp64"


def _probe(ids: torch.Tensor) -> torch.Tensor:
    """Of every magnitude and both signs. Live ones can be zeros, which hide a wrong frequency."""
    generator = torch.Generator().manual_seed(0)
    shape = _PROBED_ROWS, ids.shape[1]
    uniform = torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)
    return ((2 * uniform - 1) * math.asinh(_LARGEST_PROBE)).sinh().to(ids.device)


def _agree(ours: Sequence[torch.Tensor], its: Any) -> bool:
    return type(its) is tuple and all(
        bits.are_identical(a, b) for a, b in zip(ours, its, strict=True)
    )
