"""Why no kernel may run at the moment, or on some arguments, whatever the function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from portable_fusions import compat
from portable_fusions.runtime import modes
from portable_fusions.spec import PLAIN
from portable_fusions.verify import stock

era = object()  # a plan holds while this is the same object
_planned_for: stock.Eager | None = None


def present() -> str | None:
    """Every call passes here first, so this also drops the plans made for another eager."""
    global _planned_for
    eager = stock.eager()
    if eager is not _planned_for:
        forget()
        _planned_for = eager
    if modes.current().name == "off":
        return "the mode is off"
    if watcher := compat.interception():
        return f"{watcher} is active"
    return eager.obstacle


def forget() -> None:
    """Drop every plan, wherever it is kept."""
    global era
    era = object()


def in_arguments(tensors: Sequence[Any]) -> str | None:
    """Why their layout cannot even be read."""
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return f"a {type(tensor).__name__} is not a plain tensor"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return "a tensor is sparse, nested or quantized"
        if any(getattr(tensor, "names", ())):
            return "a tensor has named axes"
    return None
