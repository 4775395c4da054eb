"""What differs between vendors. Each list holds candidates, likeliest first: the gate chooses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from portable_fusions.kernels.orders import GroupOrder, NormOrder, Seen, SumOrder
from portable_fusions.kernels.tuning import Tuning

TABLE = "table"  # in place of a formula: look the result up among all that eager gives


class Spelling(NamedTuple):
    """A formula to try before a primitive's own, for these dtypes and arguments."""

    name: str
    formula: str
    dtypes: tuple[torch.dtype, ...]
    when: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Registry:
    """``libraries`` have the functions that formulas call as ``lib``.

    ``target`` is Triton's name for the device's compiler. ``seen`` has orders from a hardware
    record, which go before the others.
    """

    tuning: Tuning
    layer_norms: tuple[NormOrder, ...] = ()
    rms_norms: tuple[NormOrder, ...] = ()
    sums: tuple[SumOrder, ...] = ()
    spellings: tuple[Spelling, ...] = ()
    libraries: tuple[str, ...] = ("libdevice",)
    name: str = ""
    target: str = ""
    group_norms: tuple[GroupOrder, ...] = ()
    seen: tuple[Seen, ...] = ()
